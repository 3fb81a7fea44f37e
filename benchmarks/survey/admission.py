"""Invites, join requests, listings, doors and knocks. One invite and one door have a long ledger."""

from typing import Any

from benchmarks.harness import PAYLOAD
from benchmarks.survey.cases import FAR, FEW, Arguments, Case, Trial, after, args, now, read, write
from benchmarks.survey.groups import BIG
from persistence import ListedPeer, UnitOfWork

PLACE = "directory", "main"
GATE = "gate"
LASTING = {"secret": PAYLOAD, "expires_at": FAR}


def fill(uow: UnitOfWork, size: int) -> None:
    uow.invites.create(BIG, invite_id=GATE, max_uses=1000, **LASTING)
    uow.listings.set_token(*_listing(uow, "main"), PAYLOAD)
    uow.doors.open(_door(uow, GATE))
    for number in range(size // 10):
        uow.invites.create(BIG, invite_id=number, **LASTING)
        _listing(uow, number)
        uow.doors.open(_door(uow, number))
        for requests in (uow.join_requests, uow.knocks):
            requests.receive(number, number, **_by(number), body=PAYLOAD)
        uow.seen_listings.see("directory", number, identity=number, issued_at=now())
    for number in range(size // 2):
        for requests in (uow.join_requests, uow.knocks):
            requests.refuse(GATE, f"old{number}", **_by(f"old{number}"))
        _sent(uow, number)
    uow.seen_listings.set_peer(BIG, _peer("main"))


def _by(name: str | int) -> dict[str, Any]:
    return {"identity": name, "key_package": name}


def _staged(uow: UnitOfWork, name: str | int) -> tuple[str, str]:
    return "directory", uow.listings.stage("directory", name, PAYLOAD, sequence=1).name


def _listing(uow: UnitOfWork, name: str | int) -> tuple[str, str]:
    return "directory", uow.listings.publish(*_staged(uow, name), sequence=1, renew_at=FAR).name


def _door(uow: UnitOfWork, name: str | int) -> str:
    return uow.doors.add(*PLACE, name, **LASTING).id


def _sent(uow: UnitOfWork, name: str | int) -> str:
    return uow.sent_knocks.queue("directory", "other", name, name, secret=PAYLOAD).id


def _peer(name: str) -> ListedPeer:
    return ListedPeer(identity="peer", directory="directory", name=name)


def _asked(uow: UnitOfWork, trial: Trial) -> str:
    uow.invites.create(BIG, invite_id=trial.id, **LASTING)
    for number in range(FEW):
        uow.join_requests.receive(trial.id, f"{trial.id}{number}", **_by(f"{trial.id}{number}"), body=PAYLOAD)
    return trial.id


def _with_door(uow: UnitOfWork, trial: Trial) -> Arguments:
    return after(uow.doors.add(*_listing(uow, trial.id), trial.id, **LASTING), "directory", trial.id)


def _requests(path: str, *approval: str) -> list[Case]:
    def pending(uow: UnitOfWork, trial: Trial) -> str:
        return getattr(uow, path).receive(GATE, trial.id, **_by(trial.id), body=PAYLOAD).id

    def approving(uow: UnitOfWork, trial: Trial) -> str:
        return getattr(uow, path).begin_approval(pending(uow, trial)).id

    return [
        write(f"{path}.receive", lambda u, t: args(GATE, t.id, **_by(t.id), body=t.payload)),
        write(f"{path}.refuse", lambda u, t: args(GATE, t.id, **_by(t.id))),
        write(f"{path}.begin_approval", lambda u, t: args(pending(u, t))),
        write(f"{path}.approve", lambda u, t: args(approving(u, t), *approval)),
        write(f"{path}.release", lambda u, t: args(approving(u, t))),
        write(f"{path}.reject", lambda u, t: args(pending(u, t))),
        read(f"{path}.get", lambda u, t: args(0)),
        read(f"{path}.find", lambda u, t: args(0)),
        read(f"{path}.by_key_package", lambda u, t: args(0)),
        read(f"{path}.count_ledger", lambda u, t: args(GATE), grows=True),
        read(f"{path}.page"),
    ]


def _secret_knock(uow: UnitOfWork, trial: Trial) -> Arguments:
    return args(uow.knocks.receive(0, trial.id, **_by(trial.id), secret=PAYLOAD).id)


CASES = [
    write("invites.create", lambda u, t: args(BIG, **LASTING)),
    read("invites.get", lambda u, t: args(GATE)),
    read("invites.secret", lambda u, t: args(GATE)),
    read("invites.page", lambda u, t: args(BIG)),
    write("invites.revoke", lambda u, t: args(_asked(u, t))),
    write("invites.drop_ledger", lambda u, t: args(u.invites.revoke(_asked(u, t)).id)),
    *_requests("join_requests"),
    *_requests("knocks", BIG),
    read("knocks.secret", _secret_knock),
    write("listings.stage", lambda u, t: args("directory", t.id, t.payload, sequence=1)),
    write("listings.publish", lambda u, t: args(*_staged(u, t.id), sequence=1)),
    write("listings.set_retry_at", lambda u, t: args(*_staged(u, t.id), FAR)),
    write("listings.set_token", lambda u, t: args(*PLACE, t.id)),
    read("listings.token", lambda u, t: args(*PLACE)),
    write("listings.withdraw", _with_door),
    read("listings.find", lambda u, t: args(*PLACE)),
    read("listings.page"),
    write("doors.add", lambda u, t: args(*PLACE, t.id, **LASTING)),
    write("doors.open", lambda u, t: args(_door(u, t.id))),
    write("doors.close", lambda u, t: args(_door(u, t.id))),
    read("doors.get", lambda u, t: args(GATE)),
    read("doors.secret", lambda u, t: args(GATE)),
    read("doors.page", lambda u, t: args(*PLACE)),
    write("sent_knocks.queue", lambda u, t: args("directory", "other", "door", t.id, secret=t.payload)),
    write("sent_knocks.mark_sent", lambda u, t: args(_sent(u, t.id))),
    write("sent_knocks.fail", lambda u, t: args(_sent(u, t.id))),
    write("sent_knocks.join", lambda u, t: args(_sent(u, t.id), BIG)),
    read("sent_knocks.get", lambda u, t: args(0)),
    read("sent_knocks.secret", lambda u, t: args(0)),
    read("sent_knocks.count", lambda u, t: args(since=u.sent_knocks.get(_sent(u, t.id)).created_at)),
    read("sent_knocks.page"),
    read("seen_listings.find", lambda u, t: args("directory", 0)),
    write("seen_listings.see", lambda u, t: args("directory", 0, identity=0, issued_at=now())),
    write("seen_listings.set_peer", lambda u, t: args(BIG, _peer(t.id))),
    read("seen_listings.peer", lambda u, t: args(BIG)),
]
