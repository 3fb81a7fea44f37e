"""The methods that take or return a payload. Each call handles exactly one."""

import json

from benchmarks.survey import queues, turns
from benchmarks.survey.cases import Arguments, Trial, after, args, read, write
from benchmarks.survey.timing import CASES as ALL
from persistence import UnitOfWork

SIZES = {"100 B": 100, "10 KiB": 10 << 10, "1 MiB": 1 << 20}
_REUSED = """
    outbox.enqueue inbox.receive outbox.get outbox.save_progress shards.freeze state.set state.get events.append
    history.append history.pop transcript.add turns.checkpoint vault.put vault.get vault.merge peers.sessions.put
    peers.carry documents.append documents.compact welcomes.add holds.receive holds.get members.set_card floor.write
    join_requests.receive listings.stage
"""


def text(size: int) -> str:
    return "x" * (size - 2)


def structure(size: int) -> list[dict[str, object]]:
    """Its JSON has about this many bytes."""
    return [{"id": 100_000 + number, "role": "user", "text": "Hello to you"} for number in range(size // 50)]


def length(payload: object) -> int:
    return len(json.dumps(payload, separators=(",", ":")))


def _waiting(uow: UnitOfWork, trial: Trial) -> Arguments:
    return after(queues.add("outbox", uow, trial.payload, consumer=trial.id), consumer=trial.id)


def _other_value(uow: UnitOfWork, trial: Trial) -> Arguments:
    return after(uow.state.set(trial.id, [0, trial.payload]), trial.id, [1, trial.payload])


def _event(uow: UnitOfWork, trial: Trial) -> Arguments:
    uow.events.append("message", trial.payload, group=trial.id)
    return args(uow.events.lacking("agent", group=trial.id).items[0].seq - 1, view="agent")


def _said(uow: UnitOfWork, trial: Trial) -> Arguments:
    return after(uow.transcript.add(trial.id, trial.payload, direction="in"), trial.id)


def _checkpoint(uow: UnitOfWork, trial: Trial) -> Arguments:
    main = turns.main(uow)
    return args(uow.turns.checkpoint(main, turns.written(uow, main), "accepted", details=trial.payload).id)


CASES = [
    *(case for case in ALL if case.name in _REUSED.split()),
    write("outbox.claim", _waiting),
    write("state.set over a value as long", _other_value),
    read("events.read", _event),
    read("history.window", lambda u, t: after(u.history.append(t.id, t.payload), t.id)),
    read("transcript.read", _said),
    read("turns.checkpoints", _checkpoint),
    read("documents.load", lambda u, t: after(u.documents.append(t.id, t.payload), t.id)),
]
