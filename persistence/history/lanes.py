"""What the end of a shard does to its entries, however the queue comes to it."""

from collections.abc import Iterable
from datetime import timedelta

from sqlalchemy import Executable, null, update

from persistence.core.statements import Int, Statement, Str
from persistence.history import writing
from persistence.history.tables import FREE, HistoryRow
from persistence.messaging.lanes import Lane, Lanes, Stored
from persistence.messaging.records import Claim, MessageState, Reason


class ShardLanes(Lanes):
    """Whoever waits for locks takes the conversation's before its lane's, as a unit that appends and freezes does."""

    default_lease = timedelta(minutes=5)

    def lock(self, names: Iterable[tuple[str, str]]) -> dict[tuple[str, str], Lane]:
        names = list(names)
        writing.lock_existing(self.tx, [name for name, _ in names])
        return super().lock(names)

    def workable(self, locked: list[Lane]) -> list[Lane]:
        free = writing.lock_existing(self.tx, [lane.name for lane in locked], wait=False)
        return [lane for lane in locked if lane.name in free]

    def write_acked(self, claims: list[Claim], now: int) -> None:
        super().write_acked(claims, now)
        self.tx.change_each(_consume, [(claim.place.name, claim.key) for claim in claims], now + self.key_ttl)

    def close(self, lane: Lane, message: Stored, state: MessageState, now: int) -> None:
        if message.state != "dead":
            self._give_back(lane, message)
        super().close(lane, message, state, now)

    def bury(self, lane: Lane, message: Stored, reason: Reason, now: int) -> None:
        self._give_back(lane, message)
        super().bury(lane, message, reason, now)

    def _give_back(self, lane: Lane, shard: Stored) -> None:
        # The revision rises, or a compaction that has not seen these entries would delete them.
        writing.lock(self.tx, lane.name)
        if self.tx.change(_free, lane.name, shard.key):
            writing.raise_revision(self.tx, lane.name)


@Statement
def _consume(name: Str, key: Str, forget_at: Int) -> Executable:
    owned = update(HistoryRow).where(HistoryRow.conversation == name, HistoryRow.shard == key)
    return owned.values(forget_at=forget_at, item=null(), about=null(), role=null(), delivery=null())


@Statement
def _free(name: Str, key: Str) -> Executable:
    return update(HistoryRow).where(HistoryRow.conversation == name, HistoryRow.shard == key).values(shard=FREE)
