import re

import pytest

from persistence.turns import moves
from tests.helpers import ROOT

MACHINES = [moves.LEASE_MOVES, moves.GENERATION_MOVES, moves.ATTEMPT_MOVES, moves.RESERVATION_MOVES]


@pytest.mark.parametrize("machine", MACHINES, ids=lambda machine: machine.subject)
def test_the_docs_draw_exactly_the_legal_moves(machine):
    diagram = re.search(f"%% {machine.subject}\n(.*?)```", (ROOT / "docs/turns.md").read_text(), re.DOTALL)[1]
    legal = {(source, move.to) for move in machine.moves.values() for source in move.sources}
    assert set(re.findall(r"(\w+) --> (\w+)", diagram)) == {(a, b) for a, b in legal if b not in (a, None)}
