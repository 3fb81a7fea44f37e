"""Queues, dedup, state and events."""
