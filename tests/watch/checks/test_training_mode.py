import pytest

from conformance.watching.checks.training_mode import TrainingMode
from conformance.watching.events import Forward, Mode, Update, Updater
from tests.watch.checks.helpers import verdict

SGD = Updater(1, "SGD")
STEP = Update(SGD, (7,))
IN_TRAINING = Forward("Net", Mode())
IN_EVAL = Forward("Net", Mode(in_eval={1: "Net"}))


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([IN_TRAINING, STEP], "pass"),
        ([IN_TRAINING, STEP, IN_EVAL, STEP], "fail"),
        ([IN_EVAL, IN_TRAINING, STEP], "pass"),
        ([IN_EVAL, Update(SGD, (7,), unfed_parts=frozenset({"Net"}))], "pass"),
        ([Forward("Net", Mode(in_eval={1: "Net"}, matters=False)), STEP], "note"),
    ],
)
def test_verdict(events, expected):
    assert verdict(TrainingMode, events) == expected
