"""Compares the samples on which the ranks of one job have trained."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from conformance.watching.check import Finding
from conformance.watching.checks._likeness import (
    MOST_COMPARED,
    MOSTLY,
    Sample,
    are_same,
    are_same_by_no_chance,
    fingerprints_of,
    labels_of,
    overlap_of,
)
from conformance.watching.checks._rank_splits import Part
from conformance.watching.checks._replicas import are_replicas, share_nothing
from conformance.watching.events import Replica, When
from conformance.watching.measures.samples import StepInput

_FEW = 8
_LARGER = 3
"""A dataset with so many times the samples of another is the main one."""


class TrainedOn(NamedTuple):
    """Some of what one rank trained on in its first pass over a dataset."""

    name: str
    when: When
    size: int | None
    is_stream: bool
    shared_by: int
    replaces: bool
    samples: list[Sample]


class RankSamples(NamedTuple):
    """What one rank tells the others."""

    replica: Replica | None
    datasets: list[TrainedOn]
    splits_batches: bool = False
    inputs: tuple[StepInput, ...] = ()
    batches_per_pass: int = 1
    """How many batches it fetched for each backward pass, in its first epoch."""
    name_of_run: str = ""
    """The program's name for what each rank has of its own, such as `fold`."""
    name_of_method: str = ""
    """Its name for a method in which all ranks take the same prompts."""
    parts: tuple[Part, ...] = ()


def compare_ranks(shares: Mapping[int, RankSamples]) -> Iterator[Finding | None]:
    """Yield a finding for each dataset that two ranks have in common, and `None` for each that they divide."""
    ranks = _ranks_with_own_batches(shares)
    for one, other in combinations(ranks[:MOST_COMPARED], 2):
        for first, second in zip(shares[one].datasets, shares[other].datasets, strict=False):
            if not (first.samples and second.samples):
                continue
            is_divided = shares[one].splits_batches or _take_turns(shares[one], shares[other], len(ranks))
            if first.size != second.size or is_divided or not _are_shared(first, second, len(ranks)):
                yield None
                continue
            is_monotonous = first.is_stream and len(set(fingerprints_of(first.samples))) < _FEW
            seen = f"ranks {one} and {other} trained on the same samples of {first.name}"
            finding = Finding(seen, first.when, is_note=is_monotonous or _is_a_side_set(first, shares[one]))
            yield finding.excused_by(shares[one].name_of_method)
        if not shares[one].datasets and _have_same_inputs(shares[one].inputs, shares[other].inputs):
            # A model may share one batch out among the ranks by itself, so this is no proof.
            seen = f"ranks {one} and {other} gave the model the same inputs, step after step"
            yield Finding(seen, shares[one].inputs[0].when, is_note=True)


def _take_turns(first: RankSamples, second: RankSamples, ranks: int) -> bool:
    """Return whether all ranks fetch all batches, and each trains on its share of them."""
    ours = {step.sums for step in first.inputs}
    is_apart = bool(ours) and ours.isdisjoint(step.sums for step in second.inputs)
    return first.batches_per_pass == ranks and is_apart


def _is_a_side_set(dataset: TrainedOn, share: RankSamples) -> bool:
    """Return whether a far larger dataset is divided, as the unlabelled one is beside a few labelled samples."""
    divided = [other.size or 0 for other in share.datasets if other.shared_by > 1]
    return dataset.size is not None and dataset.shared_by == 1 and max(divided, default=0) >= _LARGER * dataset.size


def _have_same_inputs(first: Sequence[StepInput], second: Sequence[StepInput]) -> bool:
    ours = [step.sums for step in first]
    return len(set(ours)) >= _FEW and ours == [step.sums for step in second]


def _ranks_with_own_batches(shares: Mapping[int, RankSamples]) -> list[int]:
    """Return the ranks that train one model on different data. Of those that split its layers, one stands for all."""
    replicas = {rank: share.replica for rank, share in sorted(shares.items()) if share.replica}
    leader = min(replicas, default=0)
    ranks = []
    for rank, replica in replicas.items():
        is_alone = shares[rank].name_of_run and rank != leader and share_nothing(replicas[leader], replica)
        has_own_batches = rank == min(replica.same_batch_as, default=rank)
        if are_replicas(replicas[leader], replica) and has_own_batches and not is_alone:
            ranks.append(rank)
    return ranks


def _are_shared(first: TrainedOn, second: TrainedOn, ranks: int) -> bool:
    if first.is_stream:
        ours = fingerprints_of(first.samples)
        theirs = fingerprints_of(second.samples)
        has_same_labels = are_same_by_no_chance(labels_of(first.samples), labels_of(second.samples))
        return overlap_of(ours, theirs) >= MOSTLY or has_same_labels or are_same(ours, theirs)
    own = {sample.position: sample for sample in first.samples}
    other = {sample.position: sample for sample in second.samples}
    if first.replaces or len(own) < len(first.samples):
        return first.samples == second.samples and len(first.samples) >= _FEW
    both = sorted(own.keys() & other.keys())
    if first.shared_by == ranks:  # The datasets are the same, whatever augmentation does to their contents.
        return len(both) >= ranks
    has_same_labels = are_same_by_no_chance([own[at].label for at in both], [other[at].label for at in both])
    if len(both) >= MOSTLY * len(own) and has_same_labels:
        return True
    # Each rank may have a dataset of its own, with the same indices.
    common = [own[at].fingerprint for at in both if own[at].fingerprint == other[at].fingerprint]
    return len(set(common)) > 1 and len(common) >= max(ranks, MOSTLY * min(len(own), len(other)))
