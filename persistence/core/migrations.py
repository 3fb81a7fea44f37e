"""Runs Alembic. Imported only to migrate."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from threading import Lock
from typing import Any

from alembic import command, context, op
from alembic.config import Config
from alembic.operations import BatchOperations
from alembic.runtime.migration import MigrationContext, MigrationInfo
from alembic.util import CommandError
from sqlalchemy import Connection, MetaData, delete, insert

from persistence.core import schema
from persistence.core.tables import VERSION_TABLE, RevisionRow, include_name
from persistence.dialects import open_database
from persistence.dialects.base import Database
from persistence.dialects.ddl import keeping_triggers
from persistence.errors import PersistenceError

# Alembic's `context` and `op` are global to the process.
_one_at_a_time = Lock()


def upgrade(database: Database, revision: str = "head") -> None:
    config = Config()
    config.set_main_option("script_location", str(schema.MIGRATIONS).replace("%", "%%"))
    with _one_at_a_time, database.upgrading() as connection:
        schema.current_revision(connection)  # Again, now that no other upgrader can change it.
        config.attributes["connection"] = connection
        command.upgrade(config, revision)


def run_environment(metadata: MetaData) -> None:
    """The body of `env.py`."""
    if connection := context.config.attributes.get("connection"):
        _run(connection, metadata)
        return
    if context.is_offline_mode():
        raise CommandError("--sql is not supported: an upgrade takes a lock and records checksums.")
    target = context.get_x_argument(as_dictionary=True).get("db") or context.config.get_main_option("sqlalchemy.url")
    try:
        with closing(open_database(target, timeout=5)) as database:
            database.inspect(schema.current_revision)
            with database.upgrading() as connection:
                _run(connection, metadata)
    except PersistenceError as error:
        raise CommandError(str(error)) from None


@contextmanager
def alter_table(name: str, **options: Any) -> Iterator[BatchOperations]:
    """For migrations: `op.batch_alter_table` that loses nothing when SQLite rebuilds the table."""
    with keeping_triggers(op.get_bind(), name), op.batch_alter_table(name, **options) as batch:
        yield batch


def _run(connection: Connection, metadata: MetaData) -> None:
    context.configure(
        connection=connection,
        target_metadata=metadata,
        version_table=VERSION_TABLE,
        transactional_ddl=True,
        include_name=lambda name, type_, parents: type_ != "table" or not include_name(name, type_, parents),
        on_version_apply=_record_checksum,
    )
    context.run_migrations()


def _record_checksum(ctx: MigrationContext, step: MigrationInfo, heads: object, run_args: object) -> None:
    revision = step.up_revision_id
    if step.is_stamp or revision is None:
        return
    if step.is_upgrade:
        ctx.execute(insert(RevisionRow).values(revision=revision, checksum=schema.checksum(revision)))
    elif step.down_revision_ids:  # Undoing the first revision drops the table itself.
        ctx.execute(delete(RevisionRow).where(RevisionRow.revision == revision))
