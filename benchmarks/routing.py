"""Looking up bindings and paging through them, and a hand-written lookup to compare with."""

import random
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import Stopwatch, expect
from benchmarks.ours import open_store
from persistence import Scope, Store, TurnSettings

CHATS = 10_000
SETTINGS = TurnSettings(model="model", effort="high", tier="standard")

SCHEMA = """
PRAGMA journal_mode=WAL;
CREATE TABLE scopes (
    id INTEGER PRIMARY KEY, app TEXT, chat TEXT, kind TEXT, topic TEXT, active TEXT, UNIQUE (app, chat, kind, topic)
);
CREATE TABLE bindings (
    id TEXT PRIMARY KEY, scope INTEGER, project TEXT, creator TEXT, thread TEXT, model TEXT, effort TEXT, tier TEXT,
    pulse INTEGER DEFAULT 0, card INTEGER DEFAULT 0, mention INTEGER DEFAULT 1, context TEXT DEFAULT 'current_only',
    anchor_message TEXT, anchor_at INTEGER, settings_revision INTEGER DEFAULT 1, feedback_revision INTEGER DEFAULT 1,
    context_revision INTEGER DEFAULT 1, created_at INTEGER DEFAULT 1893456000000000,
    activated_at INTEGER DEFAULT 1893456000000000
);
"""
JOIN = """
SELECT b.* FROM scopes s JOIN bindings b ON b.id = s.active
WHERE s.app = ? AND s.chat = ? AND s.kind = ? AND s.topic = ?
"""


@dataclass(slots=True)
class HandBinding:
    id: str
    scope: int
    project: str
    creator: str
    thread: str | None
    model: str | None
    effort: str | None
    tier: str | None
    pulse: int
    card: int
    mention: int
    context: str
    anchor_message: str | None
    anchor_at: int | None
    settings_revision: int
    feedback_revision: int
    context_revision: int
    created_at: int
    activated_at: int | None


def scope(number: int) -> Scope:
    return Scope(app="bot", chat=number, kind="group")


def asked(count: int) -> list[Scope]:
    return [scope(number) for number in random.Random(1).choices(range(CHATS), k=count)]


def fill(store: Store, count: int) -> None:
    store.run(lambda uow: uow.projects.register("project", "/srv/project"))
    for start in range(0, count, 1000):
        with store.unit_of_work() as uow:
            for number in range(start, start + 1000):
                binding = uow.bindings.create(scope(number), project="project", creator="user", settings=SETTINGS)
                uow.bindings.set_thread(binding.id, f"thread-{number}")


def active(count: int, per_unit: int, place: str) -> float:
    scopes, found = asked(count), 0
    with open_store(place) as store:
        fill(store, CHATS)
        batches = [scopes[start : start + per_unit] for start in range(0, count, per_unit)]
        with Stopwatch() as watch:
            for batch in batches:
                with store.read() as uow:
                    for one in batch:
                        found += uow.bindings.active(one) is not None
    expect(found, count)
    return count / watch.seconds


def active_by_hand(count: int, place: str) -> float:
    scopes, found = asked(count), 0
    with closing(sqlite3.connect(Path(place, "hand.db"))) as db:
        db.executescript(SCHEMA)
        with db:
            for number in range(CHATS):
                key = random.randbytes(16).hex()
                db.execute("INSERT INTO scopes VALUES (?, 'bot', ?, 'group', '', ?)", (number, number, key))
                db.execute(
                    "INSERT INTO bindings (id, scope, project, creator, thread, model, effort, tier)"
                    " VALUES (?, ?, 'project', 'user', ?, 'model', 'high', 'standard')",
                    (key, number, f"thread-{number}"),
                )
        with Stopwatch() as watch:
            for one in scopes:
                row = db.execute(JOIN, (one.app, one.chat, one.kind, one.topic or "")).fetchone()
                found += HandBinding(*row) is not None
    expect(found, count)
    return count / watch.seconds


def prepare_pages(place: str) -> None:
    with open_store(place) as store:
        fill(store, 100_000)


def admin_page(number: int, place: str) -> float:
    """How often a second the page of 100 with this number is read."""
    repeats, cursor = 1000, None
    with open_store(place) as store:
        for _ in range(number - 1):
            with store.read() as uow:
                cursor = uow.bindings.page(limit=100, cursor=cursor).cursor
        with Stopwatch() as watch:
            for _ in range(repeats):
                with store.read() as uow:
                    expect(len(uow.bindings.page(limit=100, cursor=cursor).items), 100)
    return repeats / watch.seconds
