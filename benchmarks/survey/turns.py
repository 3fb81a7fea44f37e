"""Schedules and the turn journal. One generation has most attempts, and one attempt a long log."""

from datetime import time
from typing import Any

from benchmarks.harness import PAYLOAD
from benchmarks.survey.cases import BUSY, FEW, LAG, Arguments, Trial, after, args, chat, now, read, write
from benchmarks.survey.routing import FIRST, bound
from persistence import Claim, Daily, Generation, Once, PlanDetails, ProviderSession, Run, Source, UnitOfWork

DETAILS = PlanDetails(name="Report", instructions=PAYLOAD, project="main", recurrence=Daily(at=time(9), zone="UTC"))
PROVIDER = ProviderSession(provider="provider", provider_session="session", folder="/srv/main")


def fill(uow: UnitOfWork, size: int) -> None:
    main, lost = uow.runtimes.start("main"), uow.runtimes.start("lost")
    for number in range(size // 10):
        plan = _plan(uow)
        for _ in range(5):
            uow.runs.release(uow.plans.run_now(plan).id)
        uow.providers.save(uow.runtimes.start(number), PROVIDER)
        written(uow, lost, source=_source(f"lost{number}"))
    uow.runtimes.take_over(lost, previous_is_gone=True)
    uow.turns.checkpoint(main, written(uow, main, id="long"), "accepted")
    for number in range(size // 2):
        uow.turns.finish(main, written(uow, main, source=_source(number)))
        uow.turns.checkpoint(main, "long", "item_started", item=number, details=PAYLOAD)


def _plan(uow: UnitOfWork, target: object = BUSY, details: PlanDetails = DETAILS) -> str:
    return uow.plans.create(details, target=target, creator="user").id


def _due(uow: UnitOfWork) -> list[str]:
    return [_plan(uow, details=DETAILS.replace(recurrence=Once.of(now() - LAG / 10))) for _ in range(FEW)]


def _run(uow: UnitOfWork) -> str:
    return uow.plans.run_now(_plan(uow)).id


def _publishing(uow: UnitOfWork) -> str:
    return uow.runs.begin_publishing(_run(uow)).id


def _on_binding(uow: UnitOfWork) -> tuple[str, str]:
    return uow.plans.run_now(_plan(uow, binding := bound(uow))).id, binding


def _handed_off(uow: UnitOfWork, trial: Trial) -> Run:
    return uow.runs.hand_off(uow.runs.start_turn(*_on_binding(uow)).id, trial.id)


def _source(message: str | int) -> Source:
    return Source(app="bot", chat="busy", message=message)


def main(uow: UnitOfWork) -> Generation:
    return uow.runtimes.lease("main").holder


def written(uow: UnitOfWork, generation: Generation, **options: Any) -> str:
    return uow.turns.checkpoint(generation, uow.turns.prepare(generation, **options).id, "write_attempted").id


def _working(uow: UnitOfWork, trial: Trial) -> Generation:
    generation = uow.runtimes.start(trial.id)
    uow.turns.prepare(generation, source=_source(trial.id))
    return generation


def _claim(uow: UnitOfWork, trial: Trial) -> Claim:
    uow.inbox.receive(BUSY, PAYLOAD, trial.id, consumer=trial.id)
    return uow.inbox.claim(consumer=trial.id)[0]


def _to_replay(uow: UnitOfWork, trial: Trial) -> Arguments:
    uow.turns.begin(uow.runtimes.start(trial.id), claim := _claim(uow, trial))
    return args(uow.runtimes.start(trial.id, previous_is_gone=True), claim, uow.turns.evidence(claim))


def parked(uow: UnitOfWork, trial: Trial) -> str:
    attempt = written(uow, main(uow), source=_source(trial.id))
    return uow.turns.checkpoint(main(uow), attempt, "contained").id


CASES = [
    write("plans.create", lambda u, t: args(DETAILS, target=chat(t.id), creator="user", request_id=t.id)),
    write("plans.update", lambda u, t: args(_plan(u), DETAILS.replace(name="Summary"), **FIRST)),
    write("plans.delete", lambda u, t: args(_plan(u), **FIRST)),
    write("plans.run_now", lambda u, t: args(_plan(u))),
    read("plans.get", lambda u, t: args(_plan(u))),
    read("plans.page"),
    read("plans.next_due"),
    write("runs.begin_publishing", lambda u, t: args(_run(u))),
    write("runs.record_topic", lambda u, t: args(_publishing(u), message=t.id, topic=t.id)),
    write("runs.bind", lambda u, t: args(u.runs.record_topic(_publishing(u), message=t.id, topic=t.id).id)),
    write("runs.start_turn", lambda u, t: args(*_on_binding(u))),
    write("runs.hand_off", lambda u, t: args(u.runs.start_turn(*_on_binding(u)).id, t.id)),
    write("runs.turn_ended", lambda u, t: args(_handed_off(u, t).binding, t.id)),
    write("runs.release", lambda u, t: args(_run(u))),
    read("runs.get", lambda u, t: args(_run(u))),
    read("runs.page"),
    write("runs.claim_due", lambda u, t: after(_due(u)), earlier=True),
    write("runs.recover", lambda u, t: after(_run(u))),
    write("runtimes.start", lambda u, t: args(t.id)),
    write("runtimes.create", lambda u, t: args(t.id)),
    write("runtimes.activate", lambda u, t: args(u.runtimes.create(t.id))),
    write("runtimes.set_thread", lambda u, t: args(u.runtimes.start(t.id), t.id)),
    write("runtimes.stop", lambda u, t: args(_working(u, t))),
    write("runtimes.retire", lambda u, t: args(u.runtimes.stop(_working(u, t)))),
    write("runtimes.contain", lambda u, t: args(_working(u, t))),
    write("runtimes.take_over", lambda u, t: args(_working(u, t), previous_is_gone=True)),
    read("runtimes.lease", lambda u, t: args("main")),
    read("runtimes.leases"),
    read("runtimes.generation", lambda u, t: args(main(u).id)),
    write("turns.begin", lambda u, t: args(main(u), _claim(u, t))),
    write("turns.checkpoint", lambda u, t: args(main(u), "long", "item_started", item=t.id, details=t.payload)),
    write("turns.finish", lambda u, t: args(main(u), written(u, main(u), source=_source(t.id)))),
    read("turns.evidence", lambda u, t: args(_source(0))),
    write("turns.replay", _to_replay),
    write("turns.choose", lambda u, t: args(_source(t.id), "main")),
    write("turns.reserve", lambda u, t: args(main(u), _source(t.id))),
    write("turns.prepare", lambda u, t: args(main(u), source=_source(t.id))),
    write("turns.cancel_queued", lambda u, t: args(main(u), reason="stop", source=_source(t.id))),
    write("turns.reconcile", lambda u, t: args(parked(u, t), "dismissed", actor="user", reason="Old")),
    read("turns.get", lambda u, t: args("long")),
    read("turns.checkpoints", lambda u, t: args("long")),
    read("turns.attempts"),
    read("turns.attempts by state", lambda u, t: args(state="active")),
    read("turns.unsettled"),
    write("providers.save", lambda u, t: args(main(u), PROVIDER.replace(provider_session=t.id))),
    read("providers.find", lambda u, t: args(0)),
    write("providers.delete", lambda u, t: args(u.providers.save(main(u), PROVIDER).session)),
]
