import pytest

from conformance.watching.checks.replicas_equal import ReplicasEqual
from conformance.watching.events import Replica, Weights, When


def rank(*values, **facts):
    history = [Weights(updates, When(), [[value]]) for updates, value in enumerate(values)]
    return ReplicasEqual.after([Replica(["Net.weight"], history, **facts)]).share()


@pytest.mark.parametrize(
    ("first", "second", "is_judged", "fails"),
    [
        (rank(0.0, 1.0, 2.0), rank(0.0, 1.0, 2.0), True, False),
        (rank(0.0, 1.0, 2.0), rank(0.0, 1.5, 2.5), True, True),
        (rank(0.0, 1.0, 2.0), rank(0.0, 1.5, 2.0), True, False),
        (rank(0.0, 1.0, 2.0), rank(0.0, 1.0, 9.0, ends_as_trained=False), True, False),
        (rank(0.0, 1.0, 2.0), rank(5.0, 6.0, 7.0), False, False),
        (rank(0.0, 1.0, 2.0, is_data_parallel=True), rank(5.0, 6.0, 7.0, is_data_parallel=True), True, True),
    ],
)
def test_comparison(first, second, is_judged, fails):
    check = ReplicasEqual()
    check.compare({0: first, 1: second})
    assert (check.observed, any(check.findings())) == (is_judged, fails)
