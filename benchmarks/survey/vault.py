"""Shelves, peers, blocks, secrets, documents and welcomes."""

from pydantic import BaseModel

from benchmarks.harness import PAYLOAD
from benchmarks.survey.cases import DAY, FEW, Arguments, Case, Note, Trial, after, args, read, repository, write
from persistence import Capabilities, KeyPackage, Mark, NameClaim, OwnJoin, PeerSession, Slot, Transfer, UnitOfWork

SHELVES = {
    "vault": lambda data: Note(data=data),
    "peers.key_packages": lambda data: KeyPackage(data=data),
    "peers.sessions": lambda data: PeerSession(state="confirmed", data=data),
    "peers.simultaneous_creates": lambda data: Mark(),
    "peers.transfers": lambda data: Transfer(peer="peer", details=data),
    "peers.slots": lambda data: Slot(item="item"),
    "peers.claims": lambda data: NameClaim(proof=data),
    "invites.own_joins": lambda data: OwnJoin(state="joined", details=data),
}
CAPABILITIES = Capabilities(features=["text", "media"], source="direct")


def fill(uow: UnitOfWork, size: int) -> None:
    for path, make in SHELVES.items():
        shelf, value = repository(uow, path), make(PAYLOAD)
        for number in range(size if path == "vault" else size // 10):
            shelf.put(number, value)
    for number in range(size // 2):
        uow.peers.carry("away", number, PAYLOAD)
    for number in range(size // 10):
        uow.peers.set_capabilities(number, CAPABILITIES)
        uow.peers.mark_can_encrypt(number)
        uow.blocks.add(number, local_id="own")
        uow.documents.append("long", PAYLOAD)
        uow.welcomes.add(number, "peer", PAYLOAD)
    uow.welcomes.take_due(size)


def _shelf(path: str) -> list[Case]:
    def value(trial: Trial) -> BaseModel:
        return SHELVES[path](trial.payload)

    def stored(uow: UnitOfWork, trial: Trial) -> str:
        repository(uow, path).put(trial.id, value(trial))
        return trial.id

    def passing(uow: UnitOfWork, trial: Trial) -> str:
        trial.undo = lambda uow, _: repository(uow, path).delete(trial.id)
        return trial.id

    def present(uow: UnitOfWork, trial: Trial) -> str:
        passing(uow, trial)
        return stored(uow, trial)

    def several(uow: UnitOfWork, trial: Trial) -> Arguments:
        return after([repository(uow, path).put((trial.id, n), value(trial)) for n in range(FEW)], trial.id)

    return [
        read(f"{path}.load", grows=True),
        read(f"{path}.count", grows=True),
        read(f"{path}.oldest", lambda u, t: args(FEW)),
        read(f"{path}.newest", lambda u, t: args(FEW)),
        read(f"{path}.get", lambda u, t: args(present(u, t))),
        read(f"{path}.read", lambda u, t: args(present(u, t))),
        write(f"{path}.put", lambda u, t: args(passing(u, t), value(t))),
        write(f"{path}.add", lambda u, t: args(passing(u, t), value(t))),
        write(f"{path}.merge", lambda u, t: args(present(u, t), lambda old: old.model_copy())),
        write(f"{path}.reset", lambda u, t: args(present(u, t), value(t))),
        write(f"{path}.take", lambda u, t: args(stored(u, t))),
        write(f"{path}.delete", lambda u, t: args(stored(u, t))),
        write(f"{path}.clear", several),
    ]


def _document(uow: UnitOfWork, trial: Trial) -> str:
    for _ in range(FEW):
        uow.documents.append(trial.id, PAYLOAD)
    return trial.id


def _one_due(uow: UnitOfWork, trial: Trial) -> str:
    uow.welcomes.take_due(trial.size)
    uow.welcomes.add(trial.id, "peer", trial.payload)
    return trial.id


def _in_flight(uow: UnitOfWork, trial: Trial) -> str:
    uow.welcomes.add(trial.id, "peer", PAYLOAD)
    uow.welcomes.take_due(trial.size)
    return trial.id


CASES = [
    *(case for path in SHELVES for case in _shelf(path)),
    read("peers.capabilities", lambda u, t: args(0)),
    write("peers.set_capabilities", lambda u, t: args(t.id, CAPABILITIES)),
    write("peers.mark_can_encrypt", lambda u, t: args(t.id)),
    read("peers.can_encrypt", lambda u, t: args(0)),
    read("peers.transfers_to_resend"),
    write("peers.carry", lambda u, t: args("away", t.id, t.payload)),
    read("peers.carried", lambda u, t: args("away")),
    write("peers.hand_over", lambda u, t: after(u.peers.carry("away", t.id, t.payload), "away", t.id)),
    write("blocks.add", lambda u, t: args(t.id, local_id="own")),
    write("blocks.remove", lambda u, t: after(u.blocks.add(t.id, local_id="own"), t.id)),
    read("blocks.is_blocked", lambda u, t: args(0)),
    read("blocks.load", grows=True),
    write("secrets.get_or_create", lambda u, t: args(t.id)),
    read("secrets.install_id", lambda u, t: after(u.secrets.install_id())),
    read("documents.load", lambda u, t: args("long"), grows=True),
    write("documents.append", lambda u, t: args("long", t.payload)),
    write("documents.compact", lambda u, t: args(_document(u, t), t.payload, through=FEW)),
    write("documents.remove", lambda u, t: args(_document(u, t))),
    read("documents.is_removed", lambda u, t: after(u.documents.remove(t.id), t.id)),
    write("welcomes.take_due", lambda u, t: after(_one_due(u, t))),
    write("welcomes.add", lambda u, t: args(t.id, "peer", t.payload)),
    read("welcomes.find", lambda u, t: args(0)),
    write("welcomes.mark_delivered", lambda u, t: after(u.welcomes.add(t.id, "peer", t.payload), t.id)),
    write("welcomes.fail", lambda u, t: args(_in_flight(u, t), DAY)),
    write("welcomes.repair", lambda u, t: after(_in_flight(u, t)), grows=True, outcome="empty"),
]
