"""Conversations, their windows and their shards."""
