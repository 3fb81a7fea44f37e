"""The mechanisms that every subject is built from, each written once."""
