"""Tells whether two workers, or two ranks, have had the same samples."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

MOST_COMPARED = 8
"""Workers, or ranks."""
MOSTLY = 0.8
_VARIED = 0.9
_TELLING = 16
"""So many labels in a row are not the same by chance."""


class Sample(NamedTuple):
    position: int
    """Its index in the dataset, or its turn in a worker's stream."""
    fingerprint: int
    label: int


def fingerprints_of(samples: list[Sample]) -> list[int]:
    return [sample.fingerprint for sample in samples]


def labels_of(samples: list[Sample]) -> list[int]:
    return [sample.label for sample in samples]


def are_same(first: Sequence[int], second: Sequence[int]) -> bool:
    shared = min(len(first), len(second))
    return first[:shared] == second[:shared] and len(set(first[:shared])) > 1


def are_same_by_no_chance(first: Sequence[int], second: Sequence[int]) -> bool:
    """Return whether labels agree tellingly. Made-up ones may go in a cycle, and rare ones agree anywhere."""
    if not are_same(first, second):
        return False
    shared = first[: len(second)]
    is_cycle = any(shared[period:] == shared[:-period] for period in range(1, len(shared) // 2 + 1))
    changes = sum(one != other for one, other in pairwise(shared))
    return changes >= _TELLING and not is_cycle


def overlap_of(first: Sequence[int], second: Sequence[int]) -> float:
    """Return the share of the smaller that is in the larger. It is 0 where equal samples are common within either."""
    if any(len(set(samples)) < max(3, _VARIED * len(samples)) for samples in (first, second)):
        return 0.0
    return len(set(first) & set(second)) / min(len(set(first)), len(set(second)))
