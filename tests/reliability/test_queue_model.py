"""Random calls on a queue, against lists in memory."""

from dataclasses import dataclass, field
from datetime import datetime

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from persistence import OutboxPolicy, errors
from tests.helpers import MOMENT, SECOND, Each
from tests.reliability.machines import explore, refused

POLICY = OutboxPolicy(max_attempts=3, ttl=None, hold_ttl=None, key_ttl=10**9 * SECOND)
LEASE = 60 * SECOND
LANES = st.sampled_from("ab")


@dataclass(eq=False)
class Message:
    id: str
    lane: str
    key: int | None
    payload: int
    once: bool
    due: datetime | None
    state: str = "new"
    attempts: int = 0
    uncertain: bool = False
    progress: int | None = None


@dataclass
class Lane:
    line: list[Message] = field(default_factory=list)
    ready: datetime | None = None
    claim: object = None
    paused: bool = False


class QueueMachine(RuleBasedStateMachine):
    def __init__(self, store, clock, name):
        super().__init__()
        self.store, self.clock, self.queue, self.own = store, clock, Each(store, "outbox"), {"consumer": name}
        self.lanes, self.messages, self.claims = {"a": Lane(), "b": Lane()}, [], []

    @initialize(lanes=st.lists(LANES, min_size=2, max_size=4))
    def start(self, lanes):
        for lane in lanes:
            self.enqueue(lane, None, "plain")
        self.claim()

    @rule(lane=LANES, key=st.none() | st.integers(0, 2), how=st.sampled_from(["plain", "once", "held", "later"]))
    def enqueue(self, lane, key, how):
        self.clock.advance(MOMENT)
        due, payload = self.clock() + 30 * SECOND if how == "later" else None, len(self.messages)
        options = {"at_most_once": how == "once", "held": how == "held", "not_before": due}
        receipt = self.queue.enqueue(lane, payload, key, **options, **self.own)
        earlier = [one.id for one in self.messages if key is not None and (one.lane, one.key) == (lane, key)]
        assert earlier == ([] if receipt.created else [receipt.id])
        if receipt.created:
            self.messages.append(message := Message(receipt.id, lane, key, payload, how == "once", due))
            if how in ("held", "later"):
                message.state = "held" if how == "held" else "scheduled"
            else:
                self._join(message)

    @rule(seconds=st.sampled_from([0, 6, 31, 61]))
    def claim(self, seconds=0):
        self.clock.advance(seconds * SECOND)
        got = {}
        while claims := self.queue.claim(limit=9, lease=LEASE, **self.own):
            assert not got.keys() & {claim.lane for claim in claims}
            got |= {claim.lane: claim for claim in claims}
        self._promote()
        for name, lane in self.lanes.items():
            if not lane.paused:
                self._lapse(lane)
                if lane.line and lane.ready <= self.clock():
                    front, claim = lane.line[0], got.pop(name)
                    wanted = front.id, front.payload, front.attempts + 1, front.uncertain, front.progress
                    assert (claim.id, claim.payload, claim.attempts, claim.uncertain, claim.progress) == wanted
                    front.state, lane.claim, lane.ready = "leased", claim, self.clock() + LEASE
                    self.claims.append(claim)
        assert got == {}

    @precondition(lambda self: self.claims)
    @rule(back=st.integers(0, 3), how=st.sampled_from(["ack", "fail", "unsent", "final", "release", "renew", "save"]))
    def settle(self, back, how):
        claim, queue, now = self.claims[-1 - back % len(self.claims)], self.queue, self.clock()
        calls = {
            "ack": lambda: queue.ack(claim),
            "release": lambda: queue.release(claim, 5 * SECOND),
            "renew": lambda: queue.renew(claim),
            "save": lambda: queue.save_progress(claim, len(self.claims)),
        }
        lane = self.lanes[claim.lane]
        with refused(None if lane.claim is claim else errors.LeaseLost):
            calls.get(how, lambda: queue.fail(claim, "no", permanent=how == "final", sent=how != "unsent"))()
        if lane.claim is not claim:
            return
        front = lane.line[0]
        match how:
            case "ack":
                front.attempts += 1
                self._leave(front, "acked")
            case "release":
                front.state, lane.claim, lane.ready = "queued", None, now + 5 * SECOND
            case "renew":
                lane.ready = now + LEASE
            case "save":
                front.progress = len(self.claims)
            case _:
                self._end_attempt(lane, how != "unsent", now + 5 * 2**front.attempts * SECOND, final=how == "final")

    @rule(pick=st.integers(0, 99), verb=st.sampled_from(["cancel", "approve", "drop", "retry", "discard"]))
    def steer(self, pick, verb):
        states = {"cancel": ["queued", "scheduled", "held"], "approve": ["held"], "drop": ["held"]}.get(verb, ["dead"])
        fitting = [one for one in self.messages if one.state in states]
        choices = fitting if fitting and pick % 4 else self.messages
        message = choices[pick % len(choices)]
        with refused(None if message in fitting else errors.StateConflict):
            getattr(self.queue, verb)(message.id)
        if message in fitting and verb in ("approve", "retry"):
            message.attempts = 0
            self._join(message)
        elif message in fitting:
            self._leave(message, {"cancel": "cancelled", "drop": "dropped", "discard": "discarded"}[verb])

    @rule(lane=LANES, paused=st.sampled_from([False, False, True]))
    def pause(self, lane, paused):
        (self.queue.pause if paused else self.queue.resume)(lane, **self.own)
        self.lanes[lane].paused = paused

    @invariant()
    def agrees(self):
        with self.store.read() as uow:
            for one in self.messages:
                stored, ended = uow.outbox.get(one.id), one.state in ("acked", "cancelled", "dropped", "discarded")
                wanted = (
                    one.state,
                    one.attempts + (one.state == "leased"),
                    one.uncertain,
                    None if ended else one.payload,
                )
                assert (stored.state, stored.attempts, stored.uncertain, stored.payload) == wanted
            for name, lane in self.lanes.items():
                assert uow.outbox.lane(name, **self.own).depth == len(lane.line)

    def _join(self, message):
        lane = self.lanes[message.lane]
        lane.ready = lane.ready if lane.line else self.clock()
        lane.line.append(message)
        message.state = "queued"

    def _leave(self, message, state):
        lane, message.state = self.lanes[message.lane], state
        if lane.line[:1] == [message]:
            lane.claim, lane.ready = None, self.clock()
        lane.line = [other for other in lane.line if other is not message]

    def _promote(self):
        for message in self.messages:
            if message.state == "scheduled" and message.due <= self.clock():
                self._join(message)

    def _lapse(self, lane):
        if lane.claim and lane.ready <= self.clock():
            self._end_attempt(lane, True, self.clock())

    def _end_attempt(self, lane, sent, back_at, final=False):
        front = lane.line[0]
        front.attempts, front.uncertain = front.attempts + 1, front.uncertain or sent
        front.state, lane.claim, lane.ready = "queued", None, back_at
        if final or (sent and front.once) or front.attempts >= POLICY.max_attempts:
            self._leave(front, "dead")


def test_the_queue_follows_its_model(store, open_store, clock):
    explore(QueueMachine, open_store(outbox=POLICY), clock)
