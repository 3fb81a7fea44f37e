"""Groups and all that hangs on them. Most rows are in one big group."""

from typing import Any

from benchmarks.harness import PAYLOAD
from benchmarks.survey.cases import BUSY, FEW, LAG, Arguments, Trial, after, args, read, write
from persistence import GroupSettings, NewMember, UnitOfWork

BIG = "big"
SETTINGS = GroupSettings(name="Team", purpose="Work")
SPEAKER = {"sender": "peer", "instance": "phone"}
NEWS = {"task": "task", "state": "working"}


def fill(uow: UnitOfWork, size: int) -> None:
    uow.groups.create(BIG, SETTINGS, epoch=1)
    uow.members.replace(BIG, _members(size))
    for number in range(size // 2):
        uow.comparisons.answer(BIG, 1, number, "commitment", PAYLOAD)
        uow.floor.write(BIG, PAYLOAD, epoch=1, counter=number, **SPEAKER)
        uow.hops.remember(BIG, number, 1)
    for number in range(size // 10):
        uow.groups.create(number, SETTINGS)
        uow.comparisons.warn(BIG, number, "committer")
        uow.tasks.ask(BIG, number, ["peer"])
        uow.tasks.accept(BIG, number, requester="peer")
        uow.tasks.assign(BIG, "agent", number, requester=number % FEW)
    for number in range(size // 20):  # A group may hold 1,000.
        uow.holds.receive(BIG, BUSY, PAYLOAD, identity=number, task="task", consumer="held")
    uow.floor.set_holder(BIG, "peer")


def _members(count: int) -> list[NewMember]:
    return [NewMember(identity=str(number), instances=("phone",)) for number in range(count)]


def _group(uow: UnitOfWork, trial: Trial) -> str:
    return uow.groups.create(trial.id, SETTINGS).id


def _lively(uow: UnitOfWork, trial: Trial) -> str:
    uow.members.replace(_group(uow, trial), _members(FEW))
    _holds(uow, trial, trial.id)
    return trial.id


def _hold(uow: UnitOfWork, trial: Trial, group: str = BIG, **about: Any) -> str:
    return uow.holds.receive(group, BUSY, trial.payload, identity=trial.id, consumer="held", **about).id


def _holds(uow: UnitOfWork, trial: Trial, group: str = BIG, **about: Any) -> list[str]:
    return [_hold(uow, trial, group, **about) for _ in range(FEW)]


def _task(uow: UnitOfWork, trial: Trial) -> Arguments:
    return after(_holds(uow, trial, task="task"), BIG, trial.id, "task")


def _commitments(uow: UnitOfWork, group: str) -> str:
    for number in range(FEW):
        uow.comparisons.answer(group, 0, number, "commitment", PAYLOAD)
        uow.comparisons.commit(group, 0, number, PAYLOAD)
    return group


def _committed(uow: UnitOfWork, trial: Trial) -> Arguments:
    return after(uow.comparisons.commit(BIG, 1, trial.id, trial.payload), BIG, 1, trial.id)


def _old_writes(uow: UnitOfWork) -> str:
    for number in range(FEW):
        uow.floor.write(BIG, PAYLOAD, epoch=0, counter=number, **SPEAKER)
    return BIG


def _verified(uow: UnitOfWork) -> str:
    uow.members.verify(BIG, 0, epoch=1)
    return BIG


CASES = [
    write("groups.create", lambda u, t: args(t.id, SETTINGS)),
    read("groups.get", lambda u, t: args(BIG)),
    read("groups.find", lambda u, t: args(BIG)),
    read("groups.page"),
    write(
        "groups.set_settings",
        lambda u, t: args(BIG, GroupSettings(name=t.id), expected_revision=u.groups.get(BIG).revision),
    ),
    write("groups.set_status", lambda u, t: args(BIG, t.id)),
    write("groups.advance", lambda u, t: args(BIG, u.groups.get(BIG).epoch + 1, own_commit=True)),
    write("groups.count_message", lambda u, t: args(BIG)),
    write("groups.mark_out_of_sync", lambda u, t: args(BIG, t.id)),
    write("groups.mark_in_sync", lambda u, t: args(u.groups.mark_out_of_sync(BIG, t.id).id)),
    write("groups.set_hidden", lambda u, t: args(_group(u, t), True)),
    write("groups.clear", lambda u, t: args(_lively(u, t))),
    write("groups.delete", lambda u, t: args(_lively(u, t))),
    write("members.replace", lambda u, t: args(BIG, [*_members(t.size), NewMember(identity=t.id)]), grows=True),
    read("members.find", lambda u, t: args(BIG, 0)),
    read("members.page", lambda u, t: args(BIG)),
    write("members.set_display_name", lambda u, t: args(BIG, 0, t.id)),
    write("members.set_card", lambda u, t: after(u.members.set_card(BIG, 1, None), BIG, 1, t.payload)),
    write("members.verify", lambda u, t: after(u.members.unverify(BIG, 0), BIG, 0, epoch=1)),
    write("members.unverify", lambda u, t: args(_verified(u), 0)),
    write("members.reset_verification", lambda u, t: args(_verified(u))),
    write("comparisons.answer", lambda u, t: args(BIG, 1, t.id, "commitment", t.payload)),
    read("comparisons.answered", lambda u, t: args(BIG, 1)),
    write("comparisons.commit", lambda u, t: args(BIG, 1, t.id, t.payload)),
    write("comparisons.reveal", _committed),
    write("comparisons.forget", lambda u, t: args(_commitments(u, BIG), before_epoch=1)),
    write("comparisons.drop_unrevealed", lambda u, t: after(_commitments(u, BIG))),
    write("comparisons.clear", lambda u, t: args(_commitments(u, _group(u, t)))),
    write("comparisons.warn", lambda u, t: args(BIG, 0, t.id)),
    read("comparisons.warnings", lambda u, t: args(BIG, 0)),
    write("comparisons.reset_warnings", lambda u, t: after(u.comparisons.warn(BIG, t.id, "committer"), BIG, t.id)),
    read("floor.holder", lambda u, t: args(BIG)),
    write("floor.set_holder", lambda u, t: args(BIG, t.id)),
    write("floor.write", lambda u, t: args(BIG, t.payload, epoch=1, counter=0, sender=t.id, instance="phone")),
    read("floor.writes", lambda u, t: args(BIG)),
    write("floor.forget", lambda u, t: args(_old_writes(u), before_epoch=1)),
    read("holds.page", lambda u, t: args(BIG)),
    read("holds.find_grant", lambda u, t: args(BIG, 0, "task")),
    read("holds.grants", lambda u, t: args(BIG)),
    write("holds.receive", lambda u, t: args(BIG, BUSY, t.payload, identity=t.id, consumer="held")),
    write("holds.send", lambda u, t: args(BIG, BUSY, t.payload, identity=t.id, consumer="held")),
    read("holds.get", lambda u, t: args(_hold(u, t))),
    write("holds.approve", lambda u, t: args(_hold(u, t))),
    write("holds.reject", lambda u, t: args(_hold(u, t))),
    write("holds.cancel", lambda u, t: args(_hold(u, t))),
    write("holds.approve_task", _task),
    write("holds.reject_task", _task),
    write("holds.expire_due", lambda u, t: after(_holds(u, t, ttl=LAG / 2)), earlier=True),
    write("holds.clear", lambda u, t: args(_lively(u, t))),
    write("tasks.ask", lambda u, t: args(BIG, t.id, ["peer"])),
    write("tasks.update", lambda u, t: after(u.tasks.ask(BIG, t.id, [1]), BIG, t.id, sender=1, **NEWS)),
    read("tasks.progress", lambda u, t: args(BIG, 0, "peer")),
    write("tasks.accept", lambda u, t: args(BIG, t.id, requester="peer")),
    write("tasks.report", lambda u, t: after(u.tasks.accept(BIG, t.id, requester=1), BIG, t.id, requester=1, **NEWS)),
    read("tasks.accepted", lambda u, t: args(BIG, 0, "peer")),
    write("tasks.assign", lambda u, t: args(BIG, "agent", t.id, requester=0)),
    read("tasks.requester", lambda u, t: args("agent", 0)),
    write("hops.remember", lambda u, t: args(BIG, t.id, 1)),
    read("hops.find", lambda u, t: args(BIG, 0)),
]
