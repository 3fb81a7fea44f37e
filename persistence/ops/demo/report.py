"""Holds what the platform was sent against the input."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from persistence.core.inputs import Record
from persistence.ops.demo.conversations import Line, reply_to


class Sent(NamedTuple):
    chat: str
    id: str
    text: str
    thread: str
    uncertain: bool


class DemoReport(Record):
    distinct_messages: int
    kills: int
    lost: int
    out_of_order: int
    threads: int
    misrouted: int
    repeated_with_notice: int
    repeated_without_notice: int

    @property
    def promise_kept(self) -> bool:
        return not (self.lost or self.out_of_order or self.misrouted or self.repeated_without_notice)


def compare(lines: Iterable[Line], record: Sequence[Sent], kills: int) -> DemoReport:
    """A message counts as delivered only if the right reply reached the right chat.

    A reply is misrouted if it came from another thread than its chat's first one, or from another chat's.
    """
    expected: dict[tuple[str, str], tuple[int, str]] = {}
    for line in lines:
        expected.setdefault((line.chat, line.id), (len(expected), reply_to(line.sender, line.text)))
    delivered: set[int] = set()
    latest: dict[str, int] = {}
    thread_of: dict[str, str] = {}
    chat_of: dict[str, str] = {}
    out_of_order = misrouted = noticed = unnoticed = 0
    for sent in record:
        position, reply = expected.get((sent.chat, sent.id), (-1, None))
        if sent.text != reply:
            continue
        if position in delivered:
            noticed += sent.uncertain
            unnoticed += not sent.uncertain
        delivered.add(position)
        route = chat_of.setdefault(sent.thread, sent.chat), thread_of.setdefault(sent.chat, sent.thread)
        misrouted += route != (sent.chat, sent.thread)
        out_of_order += position < latest.get(sent.chat, 0)
        latest[sent.chat] = max(position, latest.get(sent.chat, 0))
    return DemoReport(
        distinct_messages=len(expected),
        kills=kills,
        lost=len(expected) - len(delivered),
        out_of_order=out_of_order,
        threads=len(chat_of),
        misrouted=misrouted,
        repeated_with_notice=noticed,
        repeated_without_notice=unnoticed,
    )
