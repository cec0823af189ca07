import pytest

from conformance.watching.checks.evaluation_mode import EvaluationMode
from conformance.watching.events import Forward, Mode, RunEnd, Update, Updater
from tests.watch.checks.helpers import verdict

WHOLE = Mode(in_training="Net", has_layer_in_training=True)
WITHOUT_A_LOADER = [Update(Updater(1, "SGD"), times=10), Forward("Net", WHOLE, has_grad=False, is_sole_model=True)]


def evaluation(mode, stage="val"):
    return [Forward("Net", mode, has_grad=False, stage=stage), RunEnd()]


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (evaluation(Mode()), "pass"),
        (evaluation(WHOLE), "fail"),
        (evaluation(WHOLE, "predict"), "note"),
        (evaluation(Mode(has_layer_in_training=True)), "note"),
        (evaluation(WHOLE, "train"), "unsupported"),
        (WITHOUT_A_LOADER, "note"),  # As when the run is killed before the verdict.
        ([*WITHOUT_A_LOADER, RunEnd()], "fail"),
    ],
)
def test_verdict(events, expected):
    assert verdict(EvaluationMode, events) == expected
