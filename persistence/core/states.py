"""The one guarded state change."""

from collections.abc import Collection, Mapping

from persistence.errors import StateConflict


class StateMachine:
    """A table of moves: for each verb, the states that it may start from."""

    def __init__(self, subject: str, moves: Mapping[str, Collection[str]]) -> None:
        self.subject = subject
        self.moves = moves

    def allows(self, verb: str, state: str) -> bool:
        return state in self.moves[verb]

    def check(self, verb: str, state: str) -> None:
        """Raise unless the move is legal. `state` comes from a row that this transaction has locked."""
        if not self.allows(verb, state):
            needed = " or ".join(self.moves[verb])
            raise StateConflict(f"Cannot {verb} a {self.subject} that is {state}. It must be {needed}.")
