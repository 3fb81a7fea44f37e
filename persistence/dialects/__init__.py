"""The only code that knows which database it is on. It knows no table."""

import os
import re
from typing import Any

from sqlalchemy import URL, Engine, make_url
from sqlalchemy.exc import ArgumentError

from persistence.dialects import sqlite
from persistence.dialects.base import Database
from persistence.dialects.postgres import Postgres
from persistence.errors import InvalidInput

Target = str | os.PathLike[str] | URL | Engine
# Taken for a path, a mistyped URL would quietly become a new SQLite file, named after the password.
_MEANT_AS_URL = re.compile(r"://|^\s*(postgres|sqlite)[\w+]*:|(^|\s)(host|dbname|password)=", re.IGNORECASE)


def open_database(target: Target | None, timeout: float, create: bool = True) -> Database:
    """The database at a path, a URL or an engine; with none of them, at `PERSISTENCE_URL`."""
    if target is None:
        target = os.environ.get("PERSISTENCE_URL", "").strip()
    if isinstance(target, Engine):
        return _from_engine(target, timeout, create)
    if isinstance(target, URL):
        return _from_url(target, timeout, create)
    if not isinstance(target, str | os.PathLike) or not os.fspath(target) or "\0" in os.fspath(target):
        raise InvalidInput("Name the database with a path, a URL or a synchronous Engine, or set PERSISTENCE_URL.")
    if isinstance(target, str) and _MEANT_AS_URL.search(target):
        return _from_url(_parse(target), timeout, create)
    return sqlite.Sqlite(os.fspath(target), None, timeout, create)


def prepare_engine(engine: Any) -> None:
    """Give the connections of an `Engine` or `AsyncEngine` the settings that `Store.join` needs."""
    engine = getattr(engine, "sync_engine", engine)
    if not isinstance(engine, Engine):
        raise InvalidInput("prepare_engine takes a SQLAlchemy Engine or AsyncEngine.")
    if engine.dialect.name == "sqlite":
        sqlite.prepare(engine)


def _parse(text: str) -> URL:
    try:
        url = make_url(text.strip())
        # SQLite's options would be ignored. After a bare @, the rest of a password would show as the host.
        sound = "?" not in text if url.get_backend_name() == "sqlite" else "@" not in f"{url.host}{url.database}"
    except (ArgumentError, ValueError):
        sound = False
    if not sound:
        raise InvalidInput(
            "The database URL is not valid. Write postgresql://user:password@host:port/name, with any @ in "
            "the password as %40. For SQLite give the plain path."
        )
    return url


def _from_url(url: URL, timeout: float, create: bool) -> Database:
    match url.get_backend_name().lower():
        case "sqlite":
            return sqlite.Sqlite(url.database or sqlite.MEMORY, None, timeout, create)
        case "postgres" | "postgresql":
            return Postgres(url, None, timeout)
    raise InvalidInput(f"The database {url.get_backend_name()!r} is not supported. Use SQLite or PostgreSQL.")


def _from_engine(engine: Engine, timeout: float, create: bool) -> Database:
    url = engine.url
    if engine.dialect.is_async or engine.dialect.name not in ("sqlite", "postgresql"):
        raise InvalidInput("Store.open takes a synchronous SQLite or PostgreSQL engine. Pass the URL instead.")
    if engine.dialect.name == "postgresql":
        return Postgres(url, engine, timeout)
    if not url.database or url.database == sqlite.MEMORY or "uri" in url.query:
        raise InvalidInput("A SQLite engine must name a plain file. For a throwaway store, pass ':memory:'.")
    return sqlite.Sqlite(url.database, engine, timeout, create)
