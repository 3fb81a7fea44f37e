"""State, dedup, events, history, the audit log and the transcript."""

from benchmarks.harness import PAYLOAD
from benchmarks.survey.cases import BUSY, DAY, FEW, SECOND, Arguments, Trial, after, args, chat, now, read, write
from persistence import UnitOfWork

LONG = chat("long")


def fill(uow: UnitOfWork, size: int) -> None:
    uow.events.add_consumer("agent")
    uow.events.hide("hidden")
    for number in range(size):
        uow.state.set(number, PAYLOAD)
        uow.state.next(number)
        uow.dedup.mark(number, DAY, value=number + 1)
        uow.events.append("message", PAYLOAD, group=BUSY)
        uow.audit.add(BUSY, direction="in", decision="drop", sender=number % FEW, message_id=number, reason="Spam")
        uow.transcript.add(BUSY, PAYLOAD, direction="in", sender=number % FEW, message_id=number)
    uow.history.extend(LONG, [PAYLOAD] * size)
    for number in range(size // 10):
        uow.history.append(chat(number), PAYLOAD)
        for _ in range(3):  # One more than the filling store keeps, which leaves a gap.
            uow.audit.add(BUSY, direction="in", decision="hold", sender=number)


def _withheld(uow: UnitOfWork, trial: Trial) -> str:
    uow.events.hide(trial.id)
    for _ in range(FEW):
        uow.events.append("message", PAYLOAD, group=trial.id)
    return trial.id


def _to_ack(uow: UnitOfWork, trial: Trial) -> Arguments:
    for _ in range(FEW):
        uow.events.append("message", PAYLOAD, group=BUSY)
    return args("agent", uow.events.lacking("agent", limit=FEW).items)


def _passing_consumer(uow: UnitOfWork, trial: Trial) -> Arguments:
    trial.undo = lambda uow, _: uow.events.remove_consumer(trial.id)
    return args(trial.id)


def _talk(uow: UnitOfWork, trial: Trial) -> str:
    uow.history.extend(trial.id, [PAYLOAD] * (trial.size // 10))
    return trial.id


def _to_replace(uow: UnitOfWork, trial: Trial) -> Arguments:
    return args(_talk(uow, trial), ["Summary"] * FEW, expected_revision=uow.history.revision(trial.id))


CASES = [
    write("state.set", lambda u, t: args(t.id, t.payload)),
    read("state.get", lambda u, t: after(u.state.set(t.id, t.payload), t.id)),
    read("state.entry", lambda u, t: args(1)),
    write("state.delete", lambda u, t: after(u.state.set(t.id, t.payload), t.id)),
    write("state.next", lambda u, t: args(1)),
    read("state.counter", lambda u, t: args(1)),
    write("state.clear_counter", lambda u, t: after(u.state.next(t.id), t.id)),
    write("state.advance_watermark", lambda u, t: args("mark", now() - SECOND)),
    read("state.watermark", lambda u, t: after(u.state.advance_watermark(t.id, now() - DAY), t.id)),
    write("state.reset_watermark", lambda u, t: after(u.state.advance_watermark(t.id, now() - DAY), t.id)),
    write("state.tick", lambda u, t: args("clock")),
    write("dedup.first_seen", lambda u, t: args(t.id, DAY)),
    write("dedup.mark", lambda u, t: args(t.id, DAY)),
    read("dedup.seen", lambda u, t: args(1)),
    read("dedup.value", lambda u, t: args(1)),
    write("dedup.forget", lambda u, t: after(u.dedup.mark(t.id, DAY), t.id)),
    write("dedup.clear", lambda u, t: after([u.dedup.mark(n, DAY, namespace=t.id) for n in range(FEW)], t.id)),
    write("events.append", lambda u, t: args("message", t.payload, group=BUSY)),
    read("events.read", lambda u, t: args(t.size // 2)),
    write("events.hide", lambda u, t: args(t.id)),
    read("events.is_hidden", lambda u, t: args("hidden")),
    write("events.reveal", lambda u, t: args(_withheld(u, t))),
    write("events.add_consumer", _passing_consumer, grows=True),
    write("events.remove_consumer", lambda u, t: after(u.events.add_consumer(t.id), t.id), grows=True),
    read("events.lacking", lambda u, t: args("agent")),
    write("events.ack", _to_ack),
    write("events.mark_read", lambda u, t: args(u.events.read_mark() + 1)),
    read("events.read_mark", lambda u, t: after(u.events.mark_read(1))),
    write("history.append", lambda u, t: args(LONG, t.payload, sender="Ann", message=t.id)),
    write("history.extend", lambda u, t: args(LONG, [PAYLOAD] * FEW)),
    write("history.append_exchange", lambda u, t: args(LONG, [PAYLOAD] * 2)),
    read("history.window", lambda u, t: args(LONG)),
    read("history.page", lambda u, t: args(LONG)),
    read("history.conversations"),
    read("history.revision", lambda u, t: args(LONG)),
    write(
        "history.mark_acked", lambda u, t: after(u.history.append(LONG, 1, message=t.id, delivery="pushed"), LONG, t.id)
    ),
    write("history.pop", lambda u, t: after(u.history.append(LONG, t.payload), LONG)),
    write("history.replace", _to_replace, grows=True),
    write("history.clear", lambda u, t: args(_talk(u, t)), grows=True),
    write("audit.add", lambda u, t: args(BUSY, direction="in", decision="drop", sender=1, reason="Spam")),
    read("audit.read", lambda u, t: args(BUSY, t.size // 2)),
    read("audit.gaps"),
    write("transcript.add", lambda u, t: args(BUSY, t.payload, direction="in", sender=1)),
    read("transcript.read", lambda u, t: args(BUSY, t.size // 2)),
]
