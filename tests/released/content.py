"""What a release stores for its successors, and how that reads through the public API."""

import json

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

import persistence as p
from persistence.testing import Clock
from tests.filling import fill
from tests.helpers import CHAT, DAY, GROUP


class Note(BaseModel):
    text: str


NOTES = p.Category("notes", Note, max_records=10)
AWKWARD = {"text": "Zoë 🙂 \0 \ud800", "huge": 1 << 2001, "nested": [1.5, None, {"": True}]}


def options():
    return {"clock": Clock(), "vault": p.VaultPolicy(categories=[NOTES])}


def write(store):
    fill(store)
    with store.unit_of_work() as uow:
        _write_messaging(uow, Clock()())
        _write_vault(uow)
        uow.history.append_exchange(GROUP, ["call", "result"])
        uow.history.append(GROUP, "reply", role="assistant", message=7, delivery="pushed")
        uow.shards.freeze(GROUP, [uow.history.append(GROUP, "frozen", message=8)], "shard")
        uow.groups.create("g"), uow.comparisons.commit("g", 0, "p", "secret"), uow.comparisons.warn("g", "p", "c")
        uow.hops.remember("g", "m", 2), uow.tasks.ask("g", "r", ["p"], task="t"), uow.floor.set_holder("g", "p")
        uow.tasks.accept("g", "r2", requester="p", task="t2")


def _write_messaging(uow, now):
    outbox = uow.outbox
    outbox.enqueue_many([("acked", "gone", "key"), ("leased", "running", "key"), ("failed", "again", "key")])
    acked, _, failed = outbox.claim(3, worker="w")
    outbox.ack(acked), outbox.save_progress(failed, {"part": 1}), outbox.fail(failed, "later")
    outbox.enqueue("waiting", AWKWARD, "key"), outbox.enqueue("paused", "long " * 2000, "key"), outbox.pause("paused")
    outbox.enqueue(CHAT, "tomorrow", not_before=now + DAY), outbox.enqueue(CHAT, "if approved", held=True)
    uow.state.set((CHAT, "awkward"), AWKWARD), uow.state.next("n"), uow.state.tick("t", 4)
    uow.state.advance_watermark("w", now - DAY), uow.dedup.mark((CHAT, 1), DAY, value="v", namespace="other")


def _write_vault(uow):
    peers = uow.peers
    uow.vault[NOTES].put((CHAT, 1), Note(text="note"))
    peers.key_packages.put("i", p.KeyPackage(data="package")), peers.sessions.put("i", p.PeerSession(state="pending"))
    peers.transfers.put("i", p.Transfer(peer="p", details="details")), peers.slots.put("i", p.Slot(item="item"))
    peers.claims.put("i", p.NameClaim(proof="proof")), peers.simultaneous_creates.put("i", p.Mark())
    peers.set_capabilities("p", p.Capabilities(features=["f"], source="direct")), peers.mark_can_encrypt("p")
    uow.invites.own_joins.put("i", p.OwnJoin(state="requested")), uow.blocks.add("spammer", local_id="me")
    uow.documents.compact("d", "snapshot", through=1), uow.documents.append("d", "delta")
    uow.secrets.get_or_create("s"), uow.secrets.install_id()


def read(store):
    """As JSON. It changes the store, since some things can be read only by taking them."""
    with store.unit_of_work() as uow:
        found = {part.__name__: part(uow) for part in (messaging, routing, conversations, groups, vault, taken)}
    return json.loads(json.dumps(found, default=_plain))


def _plain(value):
    if isinstance(value, p.Page):
        return value.items
    if isinstance(value, BaseModel):
        return {name: field for name, field in value if name not in ("token", "place")}
    return value.hex() if isinstance(value, bytes) else to_jsonable_python(value)


def messaging(uow):
    state, events = uow.state, uow.events
    return [
        *((q.status(), q.lanes(), q.dead_letters(), q.held(), q.scheduled()) for q in (uow.outbox, uow.inbox)),
        *(uow.outbox.find(lane, "key") for lane in ("acked", "leased", "failed", "waiting")),
        uow.outbox.find("paused", "key").payload == "long " * 2000,
        *(uow.inbox.addressed(), state.entry("k"), state.get((CHAT, "awkward")), state.counter("n")),
        *(state.watermark("w"), state.get("older"), uow.dedup.value((CHAT, 1), namespace="other")),
        *(events.read(), events.read(view="agent"), events.lacking("c"), events.is_hidden("hidden")),
    ]


def routing(uow):
    pages = uow.projects, uow.bindings, uow.side_topics, uow.scenes, uow.routes, uow.accounts, uow.plans, uow.runs
    active = [uow.bindings.active(binding.scope) for binding in uow.bindings.page().items]
    return [*(repository.page() for repository in pages), active, uow.defaults.name_rules("bot")]


def conversations(uow):
    turns, history = uow.turns, uow.history
    return [
        *(turns.attempts(), [turns.checkpoints(attempt.id) for attempt in turns.attempts().items]),
        *((lease, uow.providers.find(lease.holder.session)) for lease in uow.runtimes.leases().items),
        *((name, history.window(name), history.revision(name)) for name in history.conversations().items),
    ]


def groups(uow):
    def of_group(group):
        invites = [(one, uow.invites.secret(one.id)) for one in uow.invites.page(group).items]
        return [
            *(uow.members.page(group), uow.comparisons.answered(group, 0), uow.floor.writes(group), invites),
            *(uow.floor.holder(group), uow.holds.grants(group, state="approved"), uow.seen_listings.peer(group)),
        ]

    def of_listing(*place):
        return uow.listings.token(*place), [(one, uow.doors.secret(one.id)) for one in uow.doors.page(*place).items]

    return [
        *((group, of_group(group.id)) for group in uow.groups.page().items),
        *((listing, of_listing(listing.directory, listing.name)) for listing in uow.listings.page().items),
        *((knock, uow.knocks.secret(knock.id)) for knock in uow.knocks.page().items),
        *((knock, uow.sent_knocks.secret(knock.id)) for knock in uow.sent_knocks.page().items),
        *(uow.holds.page(), uow.holds.page(state="approved"), uow.join_requests.page(), uow.hops.find("g", "m")),
        *(uow.tasks.requester("agent", "task"), uow.tasks.progress("g", "r", "p"), uow.tasks.accepted("g", "r2", "p")),
        *(uow.comparisons.warnings("g", "p"), uow.audit.read(), uow.audit.gaps(), uow.transcript.read()),
    ]


def vault(uow):
    peers = uow.peers
    shelves = peers.key_packages, peers.sessions, peers.transfers, peers.slots, peers.claims, peers.simultaneous_creates
    return [
        *(list(shelf.load()) for shelf in (*shelves, uow.vault[NOTES], uow.invites.own_joins, uow.blocks)),
        *(peers.capabilities("p"), peers.can_encrypt("p"), peers.carried("p"), uow.welcomes.find("w")),
        *(uow.documents.load("d"), uow.secrets.get_or_create("s"), uow.secrets.install_id()),
    ]


def taken(uow):
    [shard] = uow.shards.claim()
    return [
        *(uow.outbox.enqueue("acked", "repeat", "key"), uow.outbox.expire_leases("w"), uow.outbox.claim(10)),
        *(uow.inbox.claim(10), uow.inbox.take_unacknowledged(settled_only=False), shard, uow.shards.entries(shard)),
        *(uow.state.tick("t"), uow.comparisons.reveal("g", 0, "p"), uow.history.append(GROUP, "repeat", message=8)),
    ]
