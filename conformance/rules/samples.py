"""An epoch has each sample once, however workers and ranks share the work.

A `BATCH_MADE` has the `indices` that a sampler drew. A stream has none, so some samples have `fingerprints` of their
contents. Equal samples are no fault: only streams that are mostly the same as each other are.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations, pairwise
from typing import NamedTuple

from conformance.rules import CountingRule, Violation, bounded
from conformance.rules.fetching import Pass
from conformance.trace import Event, Kind, When

FINGERPRINTED = 512
"""A stream's first samples, in each worker, or a dataset's first indices."""
_LARGEST = 50_000_000
_VARIED, _MOSTLY, _SOME = 0.9, 0.8, 0.2
_TELLING = 16
"""So many labels in a row are not the same by chance."""


class Share(NamedTuple):
    """Some of what one rank trained on in its first pass over a dataset."""

    name: str
    when: When
    size: int | None
    shared_by: int
    replaces: bool
    indices: list[int]
    fingerprints: list[int]
    labels: list[int]


@dataclass
class _Drawn:
    seen: bytearray
    """For each index, whether it was drawn."""
    draws: int = 0
    low_indices: list[int] = field(default_factory=list)
    by_worker: dict[int, list[int]] = field(default_factory=dict)
    labels: dict[int, list[int]] = field(default_factory=dict)
    """By worker, like the fingerprints."""
    knows_worker: bool = False


class SamplesOnce(CountingRule):
    kinds = (Kind.BATCH_MADE, Kind.PASS_END)

    def __init__(self) -> None:
        super().__init__()
        self.shares: dict[int, Share] = {}
        self._drawn: dict[Pass, _Drawn] = {}
        self._coverage: dict[int, int] = {}
        self._restarts: dict[int, int] = {}

    def see(self, event: Event) -> None:
        if event.kind is Kind.PASS_END:
            self._judge_restart(event["loader"])
        if event.kind is Kind.BATCH_MADE:
            self._draw(event)
        elif event.kind is Kind.PASS_END and event["loader"] not in self._drawn:
            # Torch's own samplers draw each sample once, or with replacement on request.
            self.observed |= bool(event["loader"].pulled) and not (event["loader"].is_stream or event["loader"].sampler)
        elif event.kind is Kind.PASS_END and (drawn := self._drawn.pop(loader := event["loader"], None)):
            (self._judge_stream if loader.is_stream else self._judge_indices)(loader, drawn)
            if loader.is_trained and loader.source not in self.shares and len(self.shares) < 4:
                prints = [each for worker in sorted(drawn.by_worker) for each in drawn.by_worker[worker]]
                facts = (loader.name, loader.when, loader.size, loader.shared_by, loader.replaces)
                labels = [each for worker in sorted(drawn.labels) for each in drawn.labels[worker]]
                self.shares[loader.source] = Share(*facts, drawn.low_indices, prints, labels)

    def _judge_restart(self, loader: Pass) -> None:
        if loader.is_dropped_at_once and loader.is_in_order and not loader.is_complete:
            restarts = self._restarts[loader.source] = self._restarts.get(loader.source, 0) + 1
            bounded(self._restarts)
            if restarts > 2:
                self.report(
                    f"{loader.name} is started anew for each step, so it gives only its first batch", loader.when
                )

    def _draw(self, event: Event) -> None:
        data = event.data
        loader, indices = data["loader"], data["indices"]
        if (drawn := self._drawn.get(loader)) is None:
            size = loader.size if loader.sampler and loader.size and loader.size <= _LARGEST else 0
            drawn = self._drawn[loader] = _Drawn(bytearray(size))
            bounded(self._drawn, 16)
        drawn.draws += data["samples"]
        drawn.knows_worker |= data["knows_worker"]
        if data["fingerprints"]:
            prints = drawn.by_worker.setdefault(data["worker"] or 0, [])
            prints += data["fingerprints"][: max(0, FINGERPRINTED - len(prints))]
            labels = drawn.labels.setdefault(data["worker"] or 0, [])
            labels += data["labels"][: max(0, FINGERPRINTED - len(labels))]
            if len(drawn.low_indices) < FINGERPRINTED:
                drawn.low_indices += [each for each in indices if each < FINGERPRINTED]
        if seen := drawn.seen:
            for index in indices:
                if -len(seen) <= index < len(seen):
                    seen[index] = 1

    def _judge_indices(self, loader: Pass, drawn: _Drawn) -> None:
        self.observed |= loader.is_complete or not loader.sampler
        if not (drawn.seen and loader.is_complete and loader.size) or loader.replaces:
            return
        distinct = drawn.seen.count(1)
        repeated, missed = drawn.draws - distinct, loader.size - distinct
        is_fixed = self._coverage.get(loader.source) == (coverage := hash(bytes(drawn.seen)))
        self._coverage[loader.source] = coverage
        bounded(self._coverage)
        if repeated > 0 and (loader.shared_by == 1 or repeated >= loader.shared_by):
            seen = f"{loader.sampler} repeated {repeated} and missed {missed} samples of {loader.name}"
            # One that draws with replacement misses other samples each time, and one that oversamples misses none.
            # One that draws far more or fewer than there are, or is given its indices, oversamples a subset.
            is_whole = abs(drawn.draws - loader.size) <= loader.size / 4 and loader.sampler != "SubsetRandomSampler"
            is_fault = is_fixed and missed > 0 and loader.shared_by == 1 and is_whole
            if is_fault or not self._found:
                self.report(seen, loader.when, is_note=not is_fault)

    def _judge_stream(self, loader: Pass, drawn: _Drawn) -> None:
        if len(drawn.by_worker) < 2:
            return
        self.observed = True
        if loader.is_exhausted and loader.size is not None and drawn.knows_worker and drawn.draws <= loader.size:
            return
        is_too_long = loader.size is not None and drawn.draws > loader.size
        for (one, first), (other, second) in combinations(sorted(drawn.by_worker.items())[:8], 2):
            if _are_same(first, second) or _overlap(first, second) >= _MOSTLY:
                # Workers that do take turns get the same samples from data that has each one twice in a row.
                may_be_data = drawn.knows_worker and _are_same(first, second) and not is_too_long
                seen = f"workers {one} and {other} of {loader.name} gave the same samples"
                self.report(seen, loader.when, is_note=may_be_data)
                return
            if not drawn.knows_worker and _are_same_by_no_chance(drawn.labels[one], drawn.labels[other]):
                seen = (
                    f"workers {one} and {other} of {loader.name} gave samples with the same labels, in the same order"
                )
                self.report(seen, loader.when)
                return
            if _overlap(first, second) >= (_SOME if not is_too_long else 1 / FINGERPRINTED):
                seen = f"workers {one} and {other} of {loader.name} gave some of the same samples"
                self.report(seen, loader.when, is_note=not is_too_long)
                return


def _are_same(first: Sequence[object], second: Sequence[object]) -> bool:
    shared = min(len(first), len(second))
    return first[:shared] == second[:shared] and len(set(first[:shared])) > 1


def _are_same_by_no_chance(first: Sequence[object], second: Sequence[object]) -> bool:
    """Made-up data may count its labels off in a cycle, and rare labels agree anywhere."""
    shared = first[: len(second)]
    is_cycle = any(shared[period:] == shared[:-period] for period in range(1, len(shared) // 2 + 1))
    changes = sum(one != other for one, other in pairwise(shared))
    return changes >= _TELLING and not is_cycle and _are_same(first, second)


def _overlap(first: Sequence[int], second: Sequence[int]) -> float:
    """The share of the smaller that is in the larger. It is 0 where equal samples are common within either."""
    if any(len(set(each)) < max(3, _VARIED * len(each)) for each in (first, second)):
        return 0.0
    return len(set(first) & set(second)) / min(len(set(first)), len(set(second)))


def shared_between_ranks(ranks: dict[int, Sequence[Share]]) -> Iterator[Violation]:
    """Replicas of one model train on different samples."""
    for (one, firsts), (other, seconds) in combinations(sorted(ranks.items())[:8], 2):
        for first, second in zip(firsts, seconds, strict=False):
            if first.size == second.size and (is_note := _is_shared(first, second, len(ranks))) is not None:
                seen = f"ranks {one} and {other} trained on the same samples of {first.name}"
                yield Violation("", seen, when=first.when, is_note=is_note)
                return


def _is_shared(first: Share, second: Share, ranks: int) -> bool | None:
    """`None` if the two are apart; otherwise whether that may be the data's doing."""
    if not first.indices:
        is_alike = _overlap(first.fingerprints, second.fingerprints) >= _MOSTLY
        if is_alike or _are_same_by_no_chance(first.labels, second.labels):
            return False
        own = [list(dict.fromkeys(each.fingerprints)) for each in (first, second)]
        return (len(own[0]) < 8) if _are_same(first.fingerprints, second.fingerprints) else None
    drawn = [list(zip(each.indices, each.fingerprints, strict=False)) for each in (first, second)]
    if first.replaces or len(set(first.indices)) < len(first.indices):
        return False if drawn[0] == drawn[1] and len(drawn[0]) >= 8 else None
    if first.shared_by == ranks:  # The datasets are the same, whatever augmentation does to their contents.
        return False if len(set(first.indices) & set(second.indices)) >= ranks else None
    ours, theirs = (dict(zip(each.indices, each.labels, strict=False)) for each in (first, second))
    both = sorted(ours.keys() & theirs.keys())
    if len(both) >= _MOSTLY * len(ours) and _are_same_by_no_chance([*map(ours.get, both)], [*map(theirs.get, both)]):
        return False
    common = set(drawn[0]) & set(drawn[1])  # Each rank may have a dataset of its own, with the same indices.
    is_varied = len({fingerprint for _, fingerprint in common}) > 1
    return False if is_varied and len(common) >= max(ranks, _MOSTLY * min(map(len, drawn))) else None
