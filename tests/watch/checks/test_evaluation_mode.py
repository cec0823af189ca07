import pytest

from conformance.watching.checks.evaluation_mode import EvaluationMode
from conformance.watching.events import Forward, Mode, RunEnd
from tests.watch.checks.helpers import verdict

WHOLE = Mode(in_training="Net", has_layer_in_training=True)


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
    ],
)
def test_verdict(events, expected):
    assert verdict(EvaluationMode, events) == expected
