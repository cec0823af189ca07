import pytest

from conformance.watching.checks.parameters_optimized import ParametersOptimized
from conformance.watching.events import GraphSearch, Stray, Update, Updater
from tests.watch.checks.helpers import verdict

STEP = Update(Updater(1, "SGD"), (7,))
HEAD = GraphSearch((Stray(0, "Net.head.weight"),))
TEACHER = GraphSearch((Stray(0, "Teacher.weight", is_in_eval_mode=True),))


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([GraphSearch(), STEP, GraphSearch()], "pass"),
        ([HEAD, STEP, HEAD], "fail"),
        ([HEAD, STEP, HEAD, GraphSearch(adopted=(0,))], "pass"),
        ([TEACHER, STEP, TEACHER], "note"),
        ([HEAD, HEAD], "unsupported"),
    ],
)
def test_verdict(events, expected):
    assert verdict(ParametersOptimized, events) == expected
