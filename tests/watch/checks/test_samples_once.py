import pytest

from conformance.watching.checks.samples_once import SamplesOnce
from conformance.watching.events import BatchMade, Draw, Pass, PassEnd
from tests.watch.checks.helpers import verdict


def epoch(*order, size=4):
    loader = Pass(is_stream=False, size=size, sampler="Own")
    return [Draw(loader, order), PassEnd(loader, pulled=1, is_exhausted=True)]


def workers(*streams):
    loader = Pass(workers=len(streams))
    made = [BatchMade(loader, worker, len(own), (), own, own) for worker, own in enumerate(streams)]
    return [*made, PassEnd(loader, pulled=2)]


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (epoch(3, 1, 2, 0), "pass"),
        (epoch(0, 0, 1, 1) + epoch(2, 2, 1, 0), "note"),
        (epoch(0, 0, 1, 1) + epoch(1, 0, 1, 0), "fail"),
        (epoch(0, 5, 5, 9, size=16) + epoch(2, 7, 2, 8, size=16), "pass"),
        (epoch(0, 5, 5, 9, size=16) + epoch(9, 5, 0, 5, size=16), "note"),
        (workers((1, 2, 3), (4, 5, 6)), "pass"),
        (workers((1, 2, 3), (1, 2, 3)), "fail"),
    ],
)
def test_verdict(events, expected):
    assert verdict(SamplesOnce, events) == expected
