"""PostgreSQL: many writers, row locks, and LISTEN/NOTIFY."""

import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib.util import find_spec
from threading import Event
from time import monotonic
from typing import Any

from sqlalchemy import (
    ARRAY,
    URL,
    BigInteger,
    BindParameter,
    ColumnElement,
    Connection,
    Engine,
    TableValuedAlias,
    Text,
    any_,
    cast,
    column,
    func,
    literal,
    literal_column,
    select,
    true,
)
from sqlalchemy.dialects.postgresql import Insert, insert
from sqlalchemy.types import TypeEngine

from persistence import errors
from persistence.dialects.base import Database
from persistence.dialects.deadline import late
from persistence.dialects.link import Link, Plan, Row
from persistence.dialects.pool import busy

_WRITERS = 10
# Rows in one statement: few enough that the largest payloads stay below the limit of 1 GB.
_PIECE = 120
_CHANNEL = "gw_commits"
_LOCK_SPACE = zlib.crc32(b"persistence") >> 1
_CONNECT_DEFAULTS = {
    "client_encoding": "utf8",
    "connect_timeout": 5,
    # A server that vanishes without a word is noticed within half a minute.
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
}
# Queue tables swing between empty and huge, and a plan kept from an empty table would scan a huge one.
_PLANNER = {
    "plan_cache_mode": "force_generic_plan",
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "enable_sort": "off",
    "jit": "off",
}


class Postgres(Database):
    one_writer = False
    limits_each = True

    def __init__(self, url: URL, source: Engine | None, timeout: float) -> None:
        if source is None:
            if find_spec("psycopg") is None:
                raise errors.StoreUnavailable("PostgreSQL needs its driver. Install the 'postgres' extra.")
            url = url.set(drivername="postgresql+psycopg")
        defaults = {name: value for name, value in _CONNECT_DEFAULTS.items() if name not in url.query}
        super().__init__(url, source, timeout, defaults)
        self.writers = self._pool(_WRITERS)
        self._lock_timeout = str(max(1, int(timeout * 1000)))
        self._for_transaction = Plan(self._settings(local=True), tuple)
        self.watch_forks()

    @staticmethod
    def insert(table: Any) -> Insert:
        return insert(table)

    @staticmethod
    def split(batch: Sequence[Row]) -> Iterator[tuple[int, Row]]:
        for start in range(0, len(batch), _PIECE):
            yield 1, tuple(map(list, zip(*batch[start : start + _PIECE], strict=True)))

    @staticmethod
    def batch_table(
        types: Sequence[TypeEngine[Any]], shape: int, bind: Callable[[TypeEngine[Any]], BindParameter[Any]]
    ) -> list[ColumnElement[Any]]:
        arrays = [Postgres.typed(bind(ARRAY(type_))) for type_ in types]
        columns = [column(f"column{number}", type_) for number, type_ in enumerate(types, 1)]
        return list(func.unnest(*arrays).table_valued(*columns).render_derived("batch").c)

    @staticmethod
    def row_by_row(query: Any) -> Any:
        # Statistics taken while a queue was idle would have it read a whole index for each batch.
        for source in query.get_final_froms():
            if isinstance(source, TableValuedAlias):
                fenced = query if query._has_row_limiting_clause else query.offset(literal_column("0"))
                lookup = fenced.correlate(source).lateral("found")
                return select(lookup).select_from(source.join(lookup, true()))
        return query

    @staticmethod
    def typed(parameter: BindParameter[Any]) -> ColumnElement[Any]:
        return cast(parameter, parameter.type)

    @staticmethod
    def among(column: Any, values: list[str]) -> ColumnElement[bool]:
        return any_(Postgres.typed(literal(values, ARRAY(Text)))) == column  # type: ignore[no-any-return]

    @staticmethod
    def in_batch(column: Any, values: ColumnElement[Any]) -> ColumnElement[bool]:
        return any_(func.array(select(values).scalar_subquery())) == column  # type: ignore[no-any-return]

    @staticmethod
    def contains(column: Any, part: str) -> ColumnElement[bool]:
        return func.strpos(column, part) > 0

    @staticmethod
    def clock() -> ColumnElement[Any]:
        return cast(func.date_part("epoch", func.clock_timestamp()) * 1_000_000, BigInteger)

    @staticmethod
    def translate(error: Exception) -> errors.PersistenceError:
        error = getattr(error, "orig", None) or error
        code = _code(error)
        # Only where the text is about the server or the schema. Elsewhere it may quote a row.
        text = str(error).partition("\n")[0]
        match code:
            case "40P01" | "40001":
                return errors.Deadlock("The transaction collided with another and was undone. Try again.")
            case "55P03":
                return busy()
            case "53100":
                return errors.StorageFull("The server's disk is full. Make room, then retry.")
            case "57014":
                return late()
            case "25006":
                return errors.InvalidInput("Cannot write here. Use store.unit_of_work(), on the primary server.")
            case "42P01" | "42703":
                return errors.SchemaMismatch(f"The database lacks something ({text}). Run its migrations.")
            case "XX001" | "XX002":
                return errors.StoreUnavailable("The database is damaged. Restore it from a backup.")
            case "42501":
                return errors.StoreUnavailable(f"The database user lacks a right ({text}). Grant it.")
            case _ if code.startswith("23"):
                kind = errors.InvalidInput if code in ("23502", "23514") else errors.Conflict
                return kind(f"The database refused a row ({text}). Correct it and start a new unit of work.")
        lost = isinstance(error, OSError) or type(error).__name__ in ("OperationalError", "InterfaceError")
        if code.startswith(("08", "28", "3D", "53", "57", "58", "25P03")) or (lost and not code):
            return errors.StoreUnavailable(f"Cannot reach PostgreSQL ({text}). Check the server and the URL.")
        return errors.PersistenceError(
            f"The database refused a statement ({type(error).__name__} {code}). Check its SQL and values."
        )

    @staticmethod
    def lock(link: Link, name: str) -> None:
        link.command(f"SELECT pg_advisory_xact_lock({_LOCK_SPACE}, {zlib.crc32(name.encode()) >> 1})")

    @staticmethod
    def limit(link: Link, seconds: float) -> None:
        link.send_command(f"SET LOCAL statement_timeout = {int(seconds * 1000) + 1}")

    @staticmethod
    def announce(link: Link, topics: Collection[str]) -> None:
        for topic in topics:
            link.send_command(_notify(topic))

    def _link(self, connection: Connection, readonly: bool) -> Link:
        if connection.dialect.driver == "psycopg":
            from persistence.dialects.pipeline import PipelineLink

            link: Link = PipelineLink(connection, self.translate, readonly)
        else:
            link = Link(connection, self.translate)
        [(encoding,)] = link.command("SHOW server_encoding")
        if encoding not in ("UTF8", "SQL_ASCII"):
            link.close()
            raise errors.StoreUnavailable(f"The database's encoding is {encoding}. Create it with UTF8.")
        if link.owns_session:
            link.command(self._settings(local=False))
        return link

    def _settings(self, local: bool) -> str:
        settings = {"lock_timeout": self._lock_timeout, **_PLANNER}
        calls = ", ".join(f"set_config('{name}', '{value}', {local})" for name, value in settings.items())
        return f"SELECT {calls}, {_durable(local)}"

    def _begin(self, link: Link, mode: str) -> None:
        link.send_command(f"BEGIN ISOLATION LEVEL {mode}")
        if not link.owns_session:
            link.send(self._for_transaction, ())

    def begin_write(self, link: Link, deadline: float) -> None:
        self._begin(link, "READ COMMITTED")

    def begin_read(self, link: Link) -> None:
        in_doubt = not link.seems_alive()
        self._begin(link, "REPEATABLE READ, READ ONLY")
        if in_doubt:  # A connection that died while idle must be found out before the unit starts.
            link.flush()

    def hand_to_orm(self, link: Link) -> None:
        for name in _PLANNER:
            link.send_command(f"SET LOCAL {name} TO DEFAULT")
        link.flush()

    def take_from_orm(self, link: Link) -> None:
        link.send(self._for_transaction, ())

    def commit(self, link: Link, topics: Collection[str]) -> None:
        try:
            # After the commit, because NOTIFY holds a server-wide lock until its transaction is on disk.
            link.commit(*map(_notify, topics))
            return
        except Exception as error:
            failure, refused = link.fail(error), _code(error).startswith(("42", "XX"))
        if isinstance(failure, errors.StoreUnavailable) and not refused:
            raise errors.OutcomeUnknown(
                "The connection was lost during the commit, so its outcome is unknown. "
                "Look before you repeat the work, or repeat it with the same keys."
            )
        raise failure

    def _begin_upgrade(self, link: Link, deadline: float) -> None:
        link.command("BEGIN ISOLATION LEVEL READ COMMITTED")
        wait = round(deadline - monotonic())
        link.command(f"SELECT set_config('lock_timeout', '{wait}s', true), {_durable(local=True)}")
        self.lock(link, "upgrade")

    def adopt(self, link: Link) -> Callable[[], object]:
        settings = "current_setting('lock_timeout'), current_setting('transaction_isolation')"
        [(before, isolation, _)] = link.command(f"SELECT {settings}, {_durable(local=True)}")
        link.sees_commits = isolation in ("read committed", "read uncommitted")
        if before != "0":
            return lambda: None
        link.command(f"SET LOCAL lock_timeout = {self._lock_timeout}")
        return lambda: link.command("SET LOCAL lock_timeout = 0")

    def watch(self, heard: Callable[[str | None], None], stop: Event) -> None:
        link: Any = self._connect(readonly=True)
        try:
            if link.owns_session:
                link.guard(_listen, link.driver, heard, stop)
        finally:
            link.close()
        stop.wait()


def _code(error: Exception) -> str:
    code = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or ""
    if not code and error.args and isinstance(error.args[0], dict):  # pg8000
        code = error.args[0].get("C", "")
    return str(code)


def _durable(local: bool) -> str:
    """Only `off` loses commits. Any other choice, such as waiting for a replica, is the operator's."""
    turn_on = f"set_config('synchronous_commit', 'on', {local})"
    return f"CASE current_setting('synchronous_commit') WHEN 'off' THEN {turn_on} END"


def _notify(topic: str) -> str:
    # Topics are the library's own words and hexadecimal digests, never a caller's text.
    return f"NOTIFY {_CHANNEL}, '{topic}'"


def _listen(driver: Any, heard: Callable[[str | None], None], stop: Event) -> None:
    driver.execute(f"LISTEN {_CHANNEL}")
    heard(None)  # For whatever was committed while nobody listened.
    while not stop.is_set():
        for notice in driver.notifies(timeout=0.25, stop_after=1):
            heard(notice.payload)
