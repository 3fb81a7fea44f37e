"""Keys, the cipher that seals values under them, and the masking of credentials."""
