"""Equal samples are no fault. Only workers or ranks whose samples are mostly the same as each other's are."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations

from conformance.watching.bounds import forget_oldest
from conformance.watching.check import Finding, RankCheck, on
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
from conformance.watching.checks._rank_samples import RankSamples, TrainedOn, compare_ranks
from conformance.watching.checks._rank_splits import Part, compare_splits
from conformance.watching.checks._reach import SampleReach
from conformance.watching.checks._restarts import Restarts
from conformance.watching.events import Aspect, BatchMade, BatchSplit, Draw, Pass, PassEnd, Replica
from conformance.watching.measures.course import Epoch
from conformance.watching.measures.intents import Intent
from conformance.watching.measures.samples import SamplesGiven, ShortLength, StepInput, SubsetRead
from conformance.watching.words import has_word

_LARGEST = 50_000_000
"""The size of the largest dataset whose every index is followed."""
_MOST_DATASETS = 4
_SOME = 0.2
_MADE_TO_REPEAT = r"bootstrap\w*|bagging|(over|re)_?sampl\w*|(im)?balanced|replacement|poisson|two_stream"
"""Words in a sampler's name."""
_SEVERAL = 3
"""A pass with so many times the dataset's size is a whole run's, as where a job counts steps and not epochs."""


@dataclass
class _Drawn:
    """What one pass has drawn so far."""

    seen: bytearray
    """For each index, whether it was drawn."""
    draws: int = 0
    by_worker: dict[int, list[Sample]] = field(default_factory=dict)
    knows_worker: bool = False


class SamplesOnce(RankCheck[RankSamples]):
    id = "fetch/samples_once"
    holds = "An epoch has each sample once, however workers and ranks share it."
    needs = "a sampler, or a stream that several workers or ranks read"
    fails_when = (
        "Workers or ranks give mostly the same samples; a sampler of a whole dataset repeats some and misses the same "
        "others in two epochs; each step takes `next(iter(loader))` without shuffling; ranks split a dataset in "
        "different ways"
    )
    sound = (
        "Equal samples, replacement, oversampling, a subset, padding, ranks that take turns or split each layer or "
        "batch. Samples that no epoch reaches are a note, as is a small set that each rank has whole, beside a divided "
        "one"
    )
    harm = "An epoch has some samples several times, or lacks others, which skews training and metrics."
    fix = (
        "Draw each index once, from one iterator. Shard a stream by `get_worker_info()` and by rank, and give ranks a "
        "`DistributedSampler` with one seed."
    )
    relies_on = frozenset({Aspect.RANKS})
    share_type = RankSamples

    def set_up(self) -> None:
        self._drawn: dict[Pass, _Drawn] = {}
        self._trained: dict[int, TrainedOn] = {}
        self._coverage: dict[int, int] = {}
        self._restarts = Restarts()
        self._first_epoch: Epoch | None = None
        self._replica: Replica | None = None
        self._splits_batches = False
        self._inputs: list[StepInput] = []
        self._reach = SampleReach()
        self._subsets: dict[Pass, Part] = {}
        """Their gauge reads only a few."""

    def findings(self) -> Iterator[Finding]:
        reported = list(super().findings())
        yield from reported
        if not reported and self._replica is None:  # Other ranks may have the other samples.
            yield from self._reach.findings()

    def _drawn_in(self, loader: Pass) -> _Drawn:
        if loader not in self._drawn:
            size = loader.size or 0
            is_followed = loader.sampler and size <= _LARGEST
            self._drawn[loader] = _Drawn(bytearray(size if is_followed else 0))
            forget_oldest(self._drawn, 16)
        return self._drawn[loader]

    @on(Draw)
    def _draw(self, event: Draw) -> None:
        drawn = self._drawn_in(event.loader)
        drawn.draws += len(event.indices)
        size = len(drawn.seen)
        if not size:
            return
        for index in event.indices:
            if -size <= index < size:
                drawn.seen[index] = 1

    @on(ShortLength)
    def _short_length(self, event: ShortLength) -> None:
        seen = f"`__len__` gives {event.loader.size}, which counts the columns or keys of tables of {event.rows:,} rows"
        self.report(seen, event.when, is_note=True, times=0, fix="Return the number of rows.")

    @on(SamplesGiven)
    def _samples(self, event: SamplesGiven) -> None:
        self._restarts.note_samples(event)

    @on(Epoch)
    def _epoch(self, event: Epoch) -> None:
        self._first_epoch = self._first_epoch or event

    @on(BatchMade)
    def _batch_made(self, event: BatchMade) -> None:
        drawn = self._drawn_in(event.loader)
        drawn.knows_worker |= event.knows_worker
        if event.loader.is_stream:
            drawn.draws += event.samples
        if event.fingerprints:
            kept = drawn.by_worker.setdefault(event.worker, [])
            positions = event.indices or range(len(kept), len(kept) + len(event.fingerprints))
            kept += map(Sample, positions, event.fingerprints, event.labels)
            del kept[BatchMade.FINGERPRINTED :]

    @on(PassEnd)
    def _end_pass(self, event: PassEnd) -> None:
        loader = event.loader
        if restart := self._restarts.judge(event):
            self.keep(restart.excused_by(self.name_for(Intent.OVERFITTING)))
        self._reach.note_pass(event)
        if loader in self._subsets:
            self._subsets[loader] = self._subsets[loader]._replace(is_trained=event.is_trained)
        # Torch's own samplers draw each sample once, or with replacement on request.
        self.observed |= event.pulled > 0 and not (loader.is_stream or loader.sampler)
        drawn = self._drawn.pop(loader, None)
        if drawn is None:
            return
        if loader.is_stream:
            self._judge_workers(event, drawn)
        else:
            self._judge_sampler(event, drawn)
        samples = [sample for worker in sorted(drawn.by_worker) for sample in drawn.by_worker[worker]]
        if event.is_trained and loader.source not in self._trained and len(self._trained) < _MOST_DATASETS:
            self._trained[loader.source] = TrainedOn(
                loader.name, event.began, loader.size, loader.is_stream, loader.shared_by, loader.replaces, samples
            )

    def _judge_sampler(self, event: PassEnd, drawn: _Drawn) -> None:
        loader = event.loader
        if not (drawn.seen and drawn.draws and event.is_complete):
            return
        self.observed = True
        self._reach.note_draws(event, drawn.seen, drawn.draws)
        if loader.replaces:
            return
        size = len(drawn.seen)
        distinct = drawn.seen.count(1)
        repeated = drawn.draws - distinct
        missed = size - distinct
        coverage = hash(bytes(drawn.seen))
        is_as_before = self._coverage.get(loader.source) == coverage
        self._coverage[loader.source] = coverage
        forget_oldest(self._coverage)
        if repeated < loader.shared_by:  # Fewer are padding.
            return
        # One that draws with replacement misses other samples each time, and one that oversamples misses none.
        # One that draws more or far fewer than there are, or is given its indices, oversamples a subset.
        slack = 0 if loader.lists_indices else size / 4
        is_whole = 0 <= size - drawn.draws <= slack and loader.sampler != "SubsetRandomSampler"
        batch_size = loader.batch_size or 1
        if drawn.draws < size and repeated < batch_size and not drawn.draws % batch_size:
            return  # A subset, which is padded to whole batches.
        is_fault = is_as_before and missed > 0 and loader.shared_by == 1 and is_whole
        is_several_epochs = not missed and drawn.draws >= _SEVERAL * size
        is_of_episodes = drawn.draws * loader.shared_by < size * 3 / 4 and not is_as_before
        is_made_to_repeat = has_word(loader.sampler, _MADE_TO_REPEAT)
        if is_fault or not (is_several_epochs or is_of_episodes or is_made_to_repeat or any(super().findings())):
            seen = f"{loader.sampler} repeated {repeated} and missed {missed} samples of {loader.name}"
            finding = Finding(seen, event.began, is_note=not is_fault)
            self.keep(finding.excused_by(loader.sampler if is_made_to_repeat else self.name_for(Intent.BOOTSTRAP)))

    def _judge_workers(self, event: PassEnd, drawn: _Drawn) -> None:
        loader = event.loader
        if len(drawn.by_worker) < 2:
            return
        self.observed = True
        is_too_long = loader.size is not None and drawn.draws > loader.size
        if event.is_exhausted and loader.size is not None and drawn.knows_worker and not is_too_long:
            return
        for one, other in combinations(sorted(drawn.by_worker)[:MOST_COMPARED], 2):
            first = drawn.by_worker[one]
            second = drawn.by_worker[other]
            workers = f"workers {one} and {other} of {loader.name}"
            are_equal = are_same(fingerprints_of(first), fingerprints_of(second))
            overlap = overlap_of(fingerprints_of(first), fingerprints_of(second))
            if are_equal or overlap >= MOSTLY:
                # Workers that do take turns get the same samples from data that has each one twice in a row.
                may_be_data = drawn.knows_worker and are_equal and not is_too_long
                may_be_endless = not (are_equal or event.is_exhausted) and loader.size is None  # Each shuffles anew.
                self.report(f"{workers} gave the same samples", event.began, is_note=may_be_data or may_be_endless)
                return
            if not drawn.knows_worker and are_same_by_no_chance(labels_of(first), labels_of(second)):
                self.report(f"{workers} gave samples with the same labels, in the same order", event.began)
                return
            if overlap >= _SOME or (is_too_long and overlap > 0):
                self.report(f"{workers} gave some of the same samples", event.began, is_note=not is_too_long)
                return

    @on(BatchSplit)
    def _split(self, event: BatchSplit) -> None:
        self._splits_batches = True

    @on(SubsetRead)
    def _subset(self, event: SubsetRead) -> None:
        self._subsets[event.loader] = Part.of(event)

    @on(StepInput)
    def _keep_input(self, event: StepInput) -> None:
        self._inputs.append(event)

    @on(Replica)
    def _keep_ends(self, event: Replica) -> None:
        self._replica = self._replica or replace(event, history=[event.history[0], event.history[-1]], trail=[])

    def share(self) -> RankSamples:
        epoch = self._first_epoch
        batches = round(epoch.batches / epoch.backward_passes) if epoch and epoch.backward_passes else 1
        return RankSamples(
            self._replica,
            list(self._trained.values()),
            self._splits_batches,
            tuple(self._inputs),
            batches,
            name_of_run=self.name_for(Intent.SEPARATE_RUNS),
            name_of_method=self.name_for(Intent.SHARED_PROMPTS),
            parts=tuple(self._subsets.values()),
        )

    def compare(self, shares: Mapping[int, RankSamples]) -> None:
        if split := compare_splits({rank: share.parts for rank, share in shares.items()}):
            self.keep(split)
        for finding in compare_ranks(shares):
            self.observed = True
            if finding is not None:
                self.keep(finding)
                return
