"""Tells whether two ranks train copies of one model."""

from math import dist, isclose, isnan

from conformance.watching.events import Replica, Weights

_NEARER = 0.75
"""A new model is about as far from a trained one as that one's own start was."""


def are_replicas(first: Replica, second: Replica) -> bool:
    """Return whether they do. Without a wrapper that says so, they must have started from equal weights."""
    if first.is_data_parallel and second.is_data_parallel:
        return True
    return started_equal(first, second)


def started_equal(first: Replica, second: Replica) -> bool:
    start = first.history[0]
    return first.names == second.names and any(start.values) and not differing(start, second.history[0])


def are_averaged(first: Replica, second: Replica, later: tuple[Replica, Replica]) -> bool:
    """Return whether later optimizers start both ranks from where these two have led, as in federated learning."""
    if first.is_data_parallel or later[0].names != first.names or not started_equal(*later):
        return False
    start, *ends, next_start = map(
        _flat, (first.history[0], first.history[-1], second.history[-1], later[0].history[0])
    )
    if len({len(values) for values in (start, *ends, next_start)}) > 1:
        return False
    if next_start in ends:  # All have loaded one rank's checkpoint.
        return False
    middle = [(ours + theirs) / 2 for ours, theirs in zip(*ends, strict=True)]
    return dist(next_start, middle) < _NEARER * dist(start, middle)


def _flat(weights: Weights) -> list[float]:
    return [value for values in weights.values for value in values]


def differing(first: Weights, second: Weights) -> list[int]:
    """Return the positions of the parameters whose values differ."""
    pairs = enumerate(zip(first.values, second.values, strict=False))
    return [index for index, (ours, theirs) in pairs if not all(map(_agree, ours, theirs))]


def _agree(one: float, other: float) -> bool:
    return isclose(one, other, rel_tol=1e-6, abs_tol=1e-12) or (isnan(one) and isnan(other))
