"""Tells the owners of connections and threads that the process forks."""

import os
from weakref import WeakSet


class ForkAware:
    """Subclasses call `watch_forks` once they are whole, and override the moments that they care about."""

    def watch_forks(self) -> None:
        _watchers.add(self)

    def before_fork(self) -> None:
        """Runs in the parent."""

    def after_fork_in_parent(self) -> None:
        """Undoes `before_fork`."""

    def after_fork_in_child(self) -> None:
        """Runs in the child, where no other thread exists."""


_watchers: WeakSet[ForkAware] = WeakSet()


def _tell(moment: str) -> None:
    for watcher in list(_watchers):
        getattr(watcher, moment)()


os.register_at_fork(
    before=lambda: _tell("before_fork"),
    after_in_parent=lambda: _tell("after_fork_in_parent"),
    after_in_child=lambda: _tell("after_fork_in_child"),
)
