"""The demo's worker process: a whole small gateway, which may be killed at any moment.

It reads its settings from standard input. Its standard output stands for the chat platform.
"""

import asyncio
import json
import os
import secrets
import sys
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from threading import Thread

from persistence.core.scope import Scope
from persistence.messaging.records import Claim
from persistence.ops.demo.conversations import Line, reply_to
from persistence.routing.records import Binding
from persistence.sealing.keyring import Keyring
from persistence.store import Store
from persistence.unit_of_work import UnitOfWork
from persistence.worker import Worker

_UPDATES_PER_POLL = 20


class Gateway:
    """`name` is its app, its consumer and its project, so that it touches nothing else in the database."""

    def __init__(self, store: Store, name: str, updates: list[Line]) -> None:
        self._store = store
        self._name = name
        self._updates = updates

    async def run(self) -> None:
        await self._store.arun(lambda uow: uow.projects.bootstrap(self._name, "/demo"))
        worker = partial(Worker, consumer=self._name, name="demo", lease=timedelta(seconds=10), maintain_every=None)
        workers = worker(self._store, "inbox", self._answer, 16), worker(self._store, "outbox", self._send, 16)
        async with asyncio.TaskGroup() as tasks:
            for one in workers:
                tasks.create_task(one.run())
            while await self._store.arun(self._receive):
                pass
            while await self._store.aread(self._has_work):
                await asyncio.sleep(0.05)
            for one in workers:
                one.stop()

    def _receive(self, uow: UnitOfWork) -> bool:
        """The messages and the platform's offset commit together."""
        offset = uow.state.get((self._name, "offset"), 0)
        updates = self._updates[offset : offset + _UPDATES_PER_POLL]
        for line in updates:
            scope = Scope(app=self._name, chat=line.chat, kind="group")
            uow.inbox.receive(scope, {"sender": line.sender, "text": line.text}, key=line.id, consumer=self._name)
        uow.state.set((self._name, "offset"), offset + len(updates))
        return bool(updates)

    async def _answer(self, claim: Claim) -> Callable[[UnitOfWork], object]:
        """The reply and the agent's thread commit together with the ack, and only if the binding still stands."""
        binding = await self._store.arun(partial(self._route, claim))
        thread = binding.thread or secrets.token_hex(8)  # The stand-in agent starts one.
        reply = {"text": reply_to(**claim.payload), "thread": thread}

        def finish(uow: UnitOfWork) -> None:
            uow.bindings.confirm(binding.id)
            uow.bindings.set_thread(binding.id, thread)
            uow.outbox.enqueue(binding.scope, reply, key=claim.key, consumer=self._name)

        return finish

    def _route(self, claim: Claim, uow: UnitOfWork) -> Binding:
        assert claim.scope is not None
        sender = claim.payload["sender"]
        return uow.bindings.active(claim.scope) or uow.bindings.create(claim.scope, project=self._name, creator=sender)

    async def _send(self, claim: Claim) -> None:
        assert claim.scope is not None
        sent = claim.scope.chat, claim.key, claim.payload["text"], claim.payload["thread"], claim.uncertain
        print(json.dumps(sent), flush=True)
        await asyncio.sleep(0.003)  # The platform has the message, and its answer is on the way.

    def _has_work(self, uow: UnitOfWork) -> bool:
        return any(queue.lanes(limit=1, consumer=self._name).items for queue in (uow.inbox, uow.outbox))


def _die_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    database, keys, name, updates = json.loads(sys.stdin.readline())
    Thread(target=_die_with_parent, daemon=True).start()
    with Store.open(database, keyring=Keyring.from_text(keys)) as store:
        asyncio.run(Gateway(store, name, [Line(*update) for update in updates]).run())


if __name__ == "__main__":
    main()
