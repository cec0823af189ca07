"""Tells whether two ranks train copies of one model."""

from math import isclose, isnan

from conformance.watching.events import Replica, Weights


def are_replicas(first: Replica, second: Replica) -> bool:
    """Return whether they do. Without a wrapper that says so, they must have started from equal weights."""
    if first.is_data_parallel and second.is_data_parallel:
        return True
    return started_equal(first, second)


def started_equal(first: Replica, second: Replica) -> bool:
    start = first.history[0]
    return first.names == second.names and any(start.values) and not differing(start, second.history[0])


def differing(first: Weights, second: Weights) -> list[int]:
    """Return the positions of the parameters whose values differ."""
    pairs = enumerate(zip(first.values, second.values, strict=False))
    return [index for index, (ours, theirs) in pairs if not all(map(_agree, ours, theirs))]


def _agree(one: float, other: float) -> bool:
    return isclose(one, other, rel_tol=1e-6, abs_tol=1e-12) or (isnan(one) and isnan(other))
