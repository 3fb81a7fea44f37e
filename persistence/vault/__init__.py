"""The vault of typed, sealed records, and what is built from it."""
