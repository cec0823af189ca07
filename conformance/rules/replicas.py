"""Ranks that are copies of one model keep the same weights."""

from collections.abc import Iterator, Sequence
from math import isclose
from typing import NamedTuple

from conformance.rules import Violation
from conformance.trace import When


class Weights(NamedTuple):
    """A few values of each parameter of an optimizer, after so many updates."""

    updates: int
    when: When
    values: list[list[float]]


class Replica(NamedTuple):
    names: list[str]
    history: list[Weights]
    """From before the first update to the end."""
    is_wrapped: bool
    """Whether the rank has run a `DistributedDataParallel` that spans all ranks."""
    ends_as_trained: bool
    """Whether nothing has changed the weights since the last update, as loading the best ones on one rank would."""


def are_replicas(first: Replica, second: Replica) -> bool:
    """Unless their wrapper says otherwise, ranks that start apart hold parts of a model, or different models."""
    return first.names == second.names and (first.is_wrapped or not _differing(first.history[0], second.history[0]))


def drift(ranks: dict[int, Sequence[Replica]]) -> Iterator[Violation]:
    """Weights that start equal stay equal. Those that meet again at the end were averaged on purpose."""
    (leader, firsts), *others = sorted(ranks.items())
    for rank, seconds in others:
        for first, second in zip(firsts, seconds, strict=False):
            theirs = {each.updates: each for each in second.history[1:-1]}
            apart = [each for each in first.history[1:-1] if _differing(each, theirs.get(each.updates, each))]
            apart += first.history[-1:] * (first.ends_as_trained and second.ends_as_trained)
            if are_replicas(first, second) and apart and (at := _differing(first.history[-1], second.history[-1])):
                listed = ", ".join(first.names[index] for index in at[:3]) + " and more" * (len(at) > 3)
                began_apart = _differing(first.history[0], second.history[0])
                how = "have differed from the start" if began_apart else "started from equal weights, and now differ"
                seen = f"ranks {leader} and {rank} {how} in {listed}"
                yield Violation("", seen, when=apart[0].when)
                return


def _differing(first: Weights, second: Weights) -> list[int]:
    def agree(one: float, other: float) -> bool:
        return isclose(one, other, rel_tol=1e-6, abs_tol=1e-12) or (one != one and other != other)

    pairs = enumerate(zip(first.values, second.values, strict=False))
    return [index for index, (ours, theirs) in pairs if not all(map(agree, ours, theirs))]
