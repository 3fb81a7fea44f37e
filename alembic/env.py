"""Alembic's way in, for `alembic upgrade` and for the store alike."""

from persistence import metadata
from persistence.core.migrations import run_environment

run_environment(metadata)
