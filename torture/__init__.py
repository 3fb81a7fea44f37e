"""Runs a gateway under faults, and checks its promises. See docs/reliability.md."""
