"""Turns stored entries into records."""

from collections.abc import Iterable

from sqlalchemy import Executable, select

from persistence.core import payloads
from persistence.core.clock import to_datetime
from persistence.core.scope import decode_lane
from persistence.core.statements import Int, Statement, Str
from persistence.core.tables import Seal
from persistence.core.transaction import Transaction
from persistence.dialects.link import Row
from persistence.errors import Unreadable
from persistence.history.records import HistoryEntry
from persistence.history.tables import HistoryRow

ITEM, ABOUT = Seal(HistoryRow.item), Seal(HistoryRow.about)
COLUMNS = "seq", "id", "message", "delivery", "role", "created_at", "about", "item"


def newest(tx: Transaction, name: str, shard: str, limit: int, least: int = 0) -> list[Row]:
    """The last rows of the window or of a shard, from a place on, oldest first."""
    return tx.rows(_newest, name, shard, least, limit)[::-1]


def entries(tx: Transaction, name: str, rows: Iterable[Row]) -> list[HistoryEntry]:
    """One damaged entry does not keep the others from loading."""
    conversation, found, open_ = decode_lane(name), [], tx.context.keys.open
    place = ITEM.at(name, "")
    for seq, id_, message, delivery, role, at, about, sealed in rows:
        item = sender = media = None
        try:
            item = payloads.decode(open_(tx, sealed, b"%b%d" % (place, id_)))
            if about is not None:
                sender, media = tx.open_value(about, ABOUT.at(name, str(id_)))
            unreadable = False
        except Unreadable:
            unreadable = True
        fields = {
            "conversation": conversation,
            "id": id_,
            "seq": seq,
            "item": item,
            "sender": sender,
            "role": role,
            "at": to_datetime(at),
            "message": message,
            "media": media,
            "delivery": delivery,
            "unreadable": unreadable,
        }
        found.append(HistoryEntry._trusted(fields))
    return found


@Statement
def _newest(name: Str, shard: Str, least: Int, limit: Int) -> Executable:
    h = HistoryRow
    rows = select(*(getattr(h, column) for column in COLUMNS))
    rows = rows.where(h.conversation == name, h.shard == shard, h.seq >= least, h.forget_at.is_(None))
    return rows.order_by(h.seq.desc(), h.id.desc()).limit(limit)
