"""The outbox, the inbox and the shards. Each has one long lane, and many short ones."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from benchmarks.harness import PAYLOAD
from benchmarks.survey.cases import BUSY, DAY, FAR, FEW, LAG, Case, Trial, after, args, chat, read, write
from persistence import Claim, Scope, UnitOfWork, errors

# A consumer with only the long lane, so that a claim comes from there. Shards have no choice of consumer.
DEEP = {"outbox": "deep", "inbox": "deep", "shards": "default"}


def add(queue: str, uow: UnitOfWork, payload: object = PAYLOAD, lane: Scope = BUSY, **options: Any) -> str:
    if queue == "shards":
        return uow.shards.freeze(lane, uow.history.extend(lane, [PAYLOAD]), payload).id
    put = uow.outbox.enqueue if queue == "outbox" else uow.inbox.receive
    return put(lane, payload, **{"consumer": DEEP[queue], **options}).id


def fill(uow: UnitOfWork, size: int) -> None:
    for name in DEEP:
        queue, some = getattr(uow, name), range(size // 10)
        for _ in range(2):
            for number in some:
                add(name, uow, lane=chat(number), consumer="default")
        for claim in queue.claim(len(some)):
            queue.fail(claim, "No answer", permanent=True)
        for number in range(size // 10 if name == "shards" else size):
            add(name, uow, key=number)
        for number in some:
            if name == "shards":
                queue.pause(chat(number))
            else:
                add(name, uow, held=True)
                add(name, uow, not_before=FAR)
    for _ in range(size // 10):
        add("inbox", uow, addressed=True)


def give_back(queue: str, uow: UnitOfWork, claims: list[Claim]) -> None:
    for claim in claims[:1] if len({claim.lane for claim in claims}) == 1 else claims:
        with suppress(errors.LeaseLost):
            getattr(uow, queue).release(claim)


def claims(queue: str, uow: UnitOfWork, trial: Trial, count: int = 1) -> list[Claim]:
    for _ in range(count):
        add(queue, uow)
    taken = getattr(uow, queue).claim(consumer=DEEP[queue], per_lane=count, worker=trial.id)
    trial.undo = lambda uow, _: give_back(queue, uow, taken)
    return taken


def claimed(queue: str, uow: UnitOfWork, trial: Trial) -> Claim:
    return claims(queue, uow, trial)[0]


def dead(queue: str, uow: UnitOfWork, trial: Trial) -> str:
    getattr(uow, queue).fail(claim := claimed(queue, uow, trial), "No answer", permanent=True)
    return claim.id


def _undoing(trial: Trial, undo: Callable[[UnitOfWork, Any], object]) -> None:
    trial.undo = undo


def _shared(q: str) -> list[Case]:
    one, new, deep = partial(claimed, q), partial(add, q), {"consumer": DEEP[q]}
    # No shard is ever held or scheduled, and none can be retried.
    refused, empty = ({"outcome": outcome if q == "shards" else "result"} for outcome in ("refusal", "empty"))

    def resume(uow: UnitOfWork, _: object) -> None:
        getattr(uow, q).resume(BUSY, **deep)

    return [
        write(f"{q}.claim", lambda u, t: after(_undoing(t, partial(give_back, q)))),
        write(f"{q}.confirm", lambda u, t: args(one(u, t))),
        write(f"{q}.ack", lambda u, t: args(one(u, t))),
        write(f"{q}.ack_many", lambda u, t: args(claims(q, u, t, FEW)), outcome="empty"),
        write(f"{q}.fail", lambda u, t: args(one(u, t), "No answer", retry_after=0 * DAY)),
        write(f"{q}.release", lambda u, t: args(one(u, t))),
        write(f"{q}.renew", lambda u, t: args(one(u, t))),
        write(f"{q}.save_progress", lambda u, t: args(one(u, t), t.payload)),
        write(f"{q}.expire_leases", lambda u, t: after(one(u, t), t.id, **deep)),
        write(f"{q}.pause", lambda u, t: after(_undoing(t, resume), BUSY, **deep)),
        write(f"{q}.resume", lambda u, t: after(getattr(u, q).pause(BUSY, **deep), BUSY, **deep)),
        write(f"{q}.cancel", lambda u, t: args(new(u))),
        write(f"{q}.approve", lambda u, t: args(new(u, held=True)), **refused),
        write(f"{q}.drop", lambda u, t: args(new(u, held=True)), **refused),
        write(f"{q}.retry", lambda u, t: args(dead(q, u, t)), **refused),
        write(f"{q}.discard", lambda u, t: args(dead(q, u, t))),
        read(f"{q}.get", lambda u, t: args(new(u, t.payload))),
        read(f"{q}.find", lambda u, t: args(BUSY, getattr(u, q).get(new(u, key=t.id)).key, **deep)),
        read(f"{q}.dead_letters"),
        read(f"{q}.held", **empty),
        read(f"{q}.scheduled", **empty),
        read(f"{q}.lane", lambda u, t: args(BUSY, **deep)),
        read(f"{q}.lanes"),
        read(f"{q}.status"),
        write(f"{q}.mark_all_uncertain", grows=True),
    ]


def _taken(uow: UnitOfWork, trial: Trial) -> str:
    uow.inbox.ack(claim := claimed("inbox", uow, trial))
    return claim.id


def _copies(uow: UnitOfWork, trial: Trial) -> list[str]:
    return [add("inbox", uow, consumer=["deep", trial.id]) for _ in range(FEW)]


CASES = [
    write("outbox.enqueue", lambda u, t: args(BUSY, t.payload, t.id, consumer="deep")),
    write("outbox.enqueue_many", lambda u, t: args([(chat(n), PAYLOAD, t.id) for n in range(FEW)])),
    *_shared("outbox"),
    write("outbox.renew_lapsed", lambda u, t: after(add("outbox", u, consumer="late", ttl=LAG * 0.9)), earlier=True),
    write("inbox.receive", lambda u, t: args(BUSY, t.payload, t.id, consumer="deep")),
    read("inbox.addressed", lambda u, t: args(consumer="deep")),
    *_shared("inbox"),
    read("inbox.taken_by", lambda u, t: args(_taken(u, t))),
    write("inbox.take_unacknowledged", lambda u, t: after(u.inbox.mark_unacknowledged(_taken(u, t)))),
    write("inbox.mark_unacknowledged", lambda u, t: args(add("inbox", u))),
    write("inbox.remove_consumer", lambda u, t: after(_copies(u, t), t.id)),
    write("shards.freeze", lambda u, t: args(BUSY, u.history.extend(BUSY, [PAYLOAD] * FEW), t.payload)),
    read("shards.entries", lambda u, t: args(claimed("shards", u, t))),
    *_shared("shards"),
]
