"""The survey of speeds leaves nothing out, and its cases work."""

import shutil

import pytest

from benchmarks.survey import payloads
from benchmarks.survey.cases import Trial, public_methods
from benchmarks.survey.commands import COMMANDS, public_commands
from benchmarks.survey.timing import CASES, SMALLEST, bench, fill, open_store


@pytest.fixture
def place(migrated_file, file_key, tmp_path):
    return shutil.copy(migrated_file(file_key), tmp_path), tmp_path / "gateway.keys"


def test_every_method_and_command_has_a_case(place):
    with open_store(*place) as store, store.read() as uow:
        assert {case.method for case in CASES} == set(public_methods(uow))
    assert {name.partition(" --")[0] for name in COMMANDS} == set(public_commands()) - {"demo"}


def test_every_case_finds_work_to_do(place):
    fill(*place, SMALLEST)
    with bench(*place) as small:
        for case in dict.fromkeys([*CASES, *payloads.CASES]):
            small.time(case, Trial(SMALLEST))
