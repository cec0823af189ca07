import pytest

from conformance.watching.checks.epoch_told import EpochTold
from conformance.watching.events import Draw, Pass, PassEnd
from tests.watch.checks.helpers import verdict


def epoch(*order):
    loader = Pass(is_stream=False, shuffler="DistributedSampler")
    return [Draw(loader, order), PassEnd(loader, is_trained=True)]


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (epoch(2, 0, 3, 1) + epoch(1, 3, 0, 2), "pass"),
        (epoch(2, 0, 3, 1) + epoch(2, 0, 3, 1), "fail"),
        (epoch(0, 1, 2, 3) + epoch(0, 1, 2, 3), "unsupported"),
    ],
)
def test_verdict(events, expected):
    assert verdict(EpochTold, events) == expected
