"""Finds ranks that have each split one dataset in another way, as with `random_split` and no common seed."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from conformance.watching.check import Finding
from conformance.watching.events import When
from conformance.watching.measures.samples import SubsetRead

_FIX = "Split the data with one seed on all ranks, as with `random_split(..., generator=...)`."


class Part(NamedTuple):
    """A subset that one rank has read."""

    name: str
    when: When
    size: int | None
    shared_by: int
    whole: int
    checksum: int
    is_trained: bool = False

    @classmethod
    def of(cls, event: SubsetRead) -> "Part":
        loader = event.loader
        return cls(loader.name, loader.when, loader.size, loader.shared_by, event.whole, event.checksum)


def compare_splits(parts: Mapping[int, Sequence[Part]]) -> Finding | None:
    """Judge the subsets that a `DistributedSampler` divides. Without one, each rank may well have rows of its own."""
    ranks = sorted(parts)
    for rank in ranks[1:]:
        pairs = zip(parts[ranks[0]], parts[rank], strict=False)
        differing = [ours for ours, theirs in pairs if ours.size == theirs.size and ours.checksum != theirs.checksum]
        for trained in differing:
            if not trained.is_trained or trained.shared_by != len(ranks):
                continue
            seen = f"ranks {ranks[0]} and {rank} divide {trained.name} between them, and have other rows in it"
            if any(not other.is_trained and other.whole == trained.whole for other in differing):
                return Finding(f"{seen}, so each trains on rows that the other holds out", trained.when, fix=_FIX)
            return Finding(seen, trained.when, is_note=True, fix=_FIX)
    return None
