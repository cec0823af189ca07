import pytest

from conformance.watching.checks.gradients_applied import GradientsApplied
from conformance.watching.events import Aspect, Backward, Clear, GradientUse, RunEnd, Unfollowed, Update, Updater
from tests.watch.checks.helpers import verdict

SGD = Updater(1, "SGD")
BACKWARD = Backward((7,), optimizers=(SGD,))
STEP = Update(SGD, (7,))
CLEAR = Clear((7,))


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([BACKWARD, BACKWARD, STEP, CLEAR, RunEnd()], "pass"),
        ([BACKWARD, CLEAR, Update(SGD), RunEnd()], "fail"),
        ([BACKWARD, CLEAR, BACKWARD, STEP, CLEAR] * 2, "fail"),
        ([BACKWARD, GradientUse((7,), (1,)), CLEAR, BACKWARD, STEP, CLEAR] * 2, "pass"),
        ([BACKWARD] * 2 + [RunEnd()], "note"),
        ([BACKWARD] * 20 + [RunEnd()], "fail"),
        ([BACKWARD, STEP, Unfollowed(frozenset({Aspect.GRADIENT_USE}), "An engine.")], "unsupported"),
    ],
)
def test_verdict(events, expected):
    assert verdict(GradientsApplied, events) == expected
