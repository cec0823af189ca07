import pytest

from conformance.watching.checks.validation_runs import ValidationRuns
from conformance.watching.events import ValidationDue
from tests.watch.checks.helpers import verdict


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([ValidationDue(due=2, ran=2)], "pass"),
        ([ValidationDue(due=2, ran=1)], "fail"),
        ([ValidationDue(due=0, ran=0)], "unsupported"),
    ],
)
def test_verdict(events, expected):
    assert verdict(ValidationRuns, events) == expected
