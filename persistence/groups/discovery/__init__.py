"""Finding and being found: listings, doors, and knocks on the doors of others."""
