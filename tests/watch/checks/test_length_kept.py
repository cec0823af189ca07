import pytest

from conformance.watching.checks.length_kept import LengthKept
from conformance.watching.events import Pass, PassEnd
from tests.watch.checks.helpers import verdict


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([PassEnd(Pass(length=4), pulled=4)], "pass"),
        ([PassEnd(Pass(length=4), pulled=3, is_exhausted=True)], "fail"),
        ([PassEnd(Pass(length=4, workers=2, drops_last=True), pulled=3, is_exhausted=True)], "pass"),
        ([PassEnd(Pass(length=4), pulled=3)], "unsupported"),
    ],
)
def test_verdict(events, expected):
    assert verdict(LengthKept, events) == expected
