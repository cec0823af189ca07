import pytest

from conformance.watching.checks.scheduler_steps import SchedulerSteps
from conformance.watching.events import RunEnd, SchedulerHandover, SchedulerMade, SchedulerStep, Update, Updater
from tests.watch.checks.helpers import verdict

MADE = SchedulerMade(0, "StepLR", optimizer=1)
TRAINING = Update(Updater(1, "SGD"), parameters=(0,), times=10)
PLOTTING = Update(Updater(1, "SGD"), times=10)


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([MADE, TRAINING, SchedulerStep(0), RunEnd()], "pass"),
        ([MADE, TRAINING, RunEnd()], "fail"),
        ([MADE, PLOTTING, RunEnd()], "unsupported"),
        ([MADE, TRAINING, SchedulerStep(0, successor=2), RunEnd()], "fail"),
        ([MADE, TRAINING, SchedulerHandover(0), RunEnd()], "unsupported"),
        ([MADE, TRAINING, RunEnd(succeeded=False)], "unsupported"),
    ],
)
def test_verdict(events, expected):
    assert verdict(SchedulerSteps, events) == expected
