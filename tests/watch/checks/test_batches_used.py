import pytest

from conformance.watching.checks.batches_used import BatchesUsed
from conformance.watching.events import BatchUse, Pass, PassEnd, PassStart, Pull
from tests.watch.checks.helpers import verdict

LOADER = Pass()
PULL = Pull(LOADER)
USE = BatchUse("Net")


def one_pass(*events):
    return [PassStart(LOADER), *events, PassEnd(LOADER)]


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (one_pass(PULL, USE, PULL, USE), "pass"),
        (one_pass(PULL, PULL, USE, PULL, USE, USE), "pass"),
        (one_pass(PULL, USE, PULL, PULL, USE), "fail"),
        (one_pass(PULL, USE, Pull(LOADER, is_none=True), PULL, USE), "pass"),
        (one_pass(PULL, PULL), "unsupported"),
    ],
)
def test_verdict(events, expected):
    assert verdict(BatchesUsed, events) == expected
