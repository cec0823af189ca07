import pytest

from conformance.watching.checks.own_epoch import OwnEpoch
from conformance.watching.events import Prefetched
from tests.watch.checks.helpers import verdict


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([Prefetched("train", 1, 1)], "pass"),
        ([Prefetched("train", 1, 2)], "fail"),
        ([Prefetched("train", 1, 2, restarts=False)], "note"),
    ],
)
def test_verdict(events, expected):
    assert verdict(OwnEpoch, events) == expected
