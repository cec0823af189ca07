"""Tells whether two ranks train copies of one model."""

from itertools import pairwise
from math import dist, hypot, isclose, isnan

from conformance.watching.events import Replica, Weights

_NEARER = 0.75
"""A new model is about as far from a trained one as that one's own start was."""
_NEAR = 0.5
"""As a share of the weights' size."""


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


def share_nothing(first: Replica, second: Replica) -> bool:
    """Return whether no wrapper joins the two ranks, and they have learned no parameter alike."""
    learned = set(differing(first.history[0], first.history[-1]))
    return not first.is_data_parallel and learned.issubset(differing(first.history[-1], second.history[-1]))


def meet_again(first: Replica, second: Replica) -> bool:
    """Return whether weights that had parted met near their middle, at values that neither rank had had before."""
    theirs = {step.update: step for step in second.trail}
    common = [(step, theirs[step.update]) for step in first.trail if step.update in theirs]
    pairs = [pair for ours, other in common for pair in ((ours.before, other.before), (ours.after, other.after))]
    pairs = [(ours, other) for ours, other in pairs if len(ours) == len(other) > 0]
    known: set[tuple[float, ...]] = set()
    for apart, (ours, other) in pairwise(pairs):
        known.update(apart)
        middle = [(one + two) / 2 for one, two in zip(*apart, strict=True)]
        is_near = len(ours) == len(middle) and dist(ours, middle) < _NEAR * hypot(*middle)
        if apart[0] != apart[1] and ours == other and ours not in known and is_near:
            return True
    return False


def has_only_stopped(first: Replica, second: Replica) -> bool:
    """Return whether one rank made fewer updates, and all were the other's, as with uneven inputs under `join()`."""
    if not (first.trail and second.trail):
        return False
    shorter, longer = sorted((first, second), key=lambda replica: replica.trail[-1].update)
    theirs = {weights.updates: weights for weights in longer.history[:-1]}
    have_parted = any(differing(ours, theirs.get(ours.updates, ours)) for ours in shorter.history[:-1])
    return shorter.trail[-1] in longer.trail[:-1] and not have_parted


def _flat(weights: Weights) -> list[float]:
    return [value for values in weights.values for value in values]


def differing(first: Weights, second: Weights) -> list[int]:
    """Return the positions of the parameters whose values differ."""
    pairs = enumerate(zip(first.values, second.values, strict=False))
    return [index for index, (ours, theirs) in pairs if not all(map(_agree, ours, theirs))]


def _agree(one: float, other: float) -> bool:
    return isclose(one, other, rel_tol=1e-6, abs_tol=1e-12) or (isnan(one) and isnan(other))
