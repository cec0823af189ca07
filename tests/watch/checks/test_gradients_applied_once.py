import pytest

from conformance.watching.checks.gradients_applied_once import GradientsAppliedOnce
from conformance.watching.events import Aspect, Backward, Clear, Unfollowed, Update, Updater
from tests.watch.checks.helpers import verdict

SGD = Updater(1, "SGD")
STEP = Update(SGD, (7,))
UNPROVEN = Update(SGD, (7,), repeated=(7,), is_repeat_proven=False)


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([Backward((7,)), STEP], "pass"),
        ([Backward((7,), added_to=(7,)), STEP], "fail"),
        ([Backward((7,), added_to=(7,)), Clear((7,)), Backward((7,)), STEP], "pass"),
        ([Update(SGD, (7,), listed_twice=1)], "fail"),
        ([STEP, UNPROVEN], "fail"),
        ([STEP, UNPROVEN, Unfollowed(frozenset({Aspect.GRADIENT_AGE}), "A graph.")], "unsupported"),
    ],
)
def test_verdict(events, expected):
    assert verdict(GradientsAppliedOnce, events) == expected
