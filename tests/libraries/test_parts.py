"""The parts of Lightning that libraries reach for give the same through the bridge."""

import re

import pytest

from tests.libraries.processes import BRIDGE, PROGRAMS, outcome

PROGRAM = PROGRAMS / "parts.py"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return tmp_path_factory.mktemp("ours"), tmp_path_factory.mktemp("theirs")


@pytest.fixture(scope="module")
def results(folders):
    return outcome(folders[0], "parts.pt", *BRIDGE, PROGRAM, "run"), outcome(folders[1], "parts.pt", PROGRAM, "run")


@pytest.mark.parametrize("case", re.findall(r"^def (case_\w+)", PROGRAM.read_text(), re.MULTILINE))
def test_it_gives_what_lightning_gives(case, results):
    ours, theirs = results
    assert "gave" in theirs[case], theirs[case]
    assert ours[case] == theirs[case]


@pytest.mark.usefixtures("results")
def test_each_trains_on_with_the_objects_that_the_other_has_pickled(folders):
    from_ours = outcome(folders[0], "opened.pt", PROGRAM, "open")
    assert from_ours == outcome(folders[1], "opened.pt", *BRIDGE, PROGRAM, "open")
    before, _, rows = from_ours
    assert before == ["torch.float64", 16, ["logs/csv/version_0", "logs/board/version_0/inner"]]
    assert rows == 1 + 2 * 6  # The header, and a rate and a loss for each epoch of both runs.
