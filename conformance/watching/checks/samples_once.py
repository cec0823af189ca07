"""Equal samples are no fault. Only workers or ranks whose samples are mostly the same as each other's are."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, pairwise
from typing import NamedTuple

from conformance.watching.bounds import forget_oldest
from conformance.watching.check import Finding, RankCheck, on
from conformance.watching.checks._reach import SampleReach
from conformance.watching.checks._replicas import are_replicas
from conformance.watching.checks._restarts import Restarts
from conformance.watching.events import Aspect, BatchMade, BatchSplit, Draw, Pass, PassEnd, Replica, When
from conformance.watching.measures.course import Epoch
from conformance.watching.measures.samples import SamplesGiven, ShortLength, StepInput

_LARGEST = 50_000_000
"""The size of the largest dataset whose every index is followed."""
_MOST_COMPARED = 8
"""Workers, or ranks."""
_MOST_DATASETS = 4
_VARIED = 0.9
_MOSTLY = 0.8
_SOME = 0.2
_TELLING = 16
"""So many labels in a row are not the same by chance."""
_FEW = 8
_LARGER = 3
"""A dataset with so many times the samples of another is the main one."""
_SEVERAL = 3
"""A pass with so many times the dataset's size is a whole run's, as where a job counts steps and not epochs."""


class _Sample(NamedTuple):
    position: int
    """Its index in the dataset, or its turn in a worker's stream."""
    fingerprint: int
    label: int


class _Trained(NamedTuple):
    """Some of what one rank trained on in its first pass over a dataset."""

    name: str
    when: When
    size: int | None
    is_stream: bool
    shared_by: int
    replaces: bool
    samples: list[_Sample]


class _Share(NamedTuple):
    replica: Replica | None
    datasets: list[_Trained]
    splits_batches: bool = False
    inputs: tuple[StepInput, ...] = ()
    batches_per_pass: int = 1
    """How many batches it fetched for each backward pass, in its first epoch."""


@dataclass
class _Drawn:
    """What one pass has drawn so far."""

    seen: bytearray
    """For each index, whether it was drawn."""
    draws: int = 0
    by_worker: dict[int, list[_Sample]] = field(default_factory=dict)
    knows_worker: bool = False


class SamplesOnce(RankCheck[_Share]):
    id = "fetch/samples_once"
    holds = "An epoch has each sample once, however workers and ranks share it."
    needs = "a sampler, or a stream that several workers or ranks read"
    fails_when = (
        "Workers or ranks give mostly the same samples; a sampler of a whole dataset repeats some and misses the same "
        "others in two epochs; each step takes `next(iter(loader))` without shuffling"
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
    share_type = _Share

    def set_up(self) -> None:
        self._drawn: dict[Pass, _Drawn] = {}
        self._trained: dict[int, _Trained] = {}
        self._coverage: dict[int, int] = {}
        self._restarts = Restarts()
        self._first_epoch: Epoch | None = None
        self._replica: Replica | None = None
        self._splits_batches = False
        self._inputs: list[StepInput] = []
        self._reach = SampleReach()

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
            kept += map(_Sample, positions, event.fingerprints, event.labels)
            del kept[BatchMade.FINGERPRINTED :]

    @on(PassEnd)
    def _end_pass(self, event: PassEnd) -> None:
        loader = event.loader
        if restart := self._restarts.judge(event):
            self.report(restart.seen, restart.when, is_note=restart.is_note)
        self._reach.note_pass(event)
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
            self._trained[loader.source] = _Trained(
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
        if is_fault or not (is_several_epochs or is_of_episodes or any(super().findings())):
            seen = f"{loader.sampler} repeated {repeated} and missed {missed} samples of {loader.name}"
            self.report(seen, event.began, is_note=not is_fault)

    def _judge_workers(self, event: PassEnd, drawn: _Drawn) -> None:
        loader = event.loader
        if len(drawn.by_worker) < 2:
            return
        self.observed = True
        is_too_long = loader.size is not None and drawn.draws > loader.size
        if event.is_exhausted and loader.size is not None and drawn.knows_worker and not is_too_long:
            return
        for one, other in combinations(sorted(drawn.by_worker)[:_MOST_COMPARED], 2):
            first = drawn.by_worker[one]
            second = drawn.by_worker[other]
            workers = f"workers {one} and {other} of {loader.name}"
            are_same = _are_same(_fingerprints(first), _fingerprints(second))
            overlap = _overlap(_fingerprints(first), _fingerprints(second))
            if are_same or overlap >= _MOSTLY:
                # Workers that do take turns get the same samples from data that has each one twice in a row.
                may_be_data = drawn.knows_worker and are_same and not is_too_long
                may_be_endless = not (are_same or event.is_exhausted) and loader.size is None  # Each shuffles anew.
                self.report(f"{workers} gave the same samples", event.began, is_note=may_be_data or may_be_endless)
                return
            if not drawn.knows_worker and _are_same_by_no_chance(_labels(first), _labels(second)):
                self.report(f"{workers} gave samples with the same labels, in the same order", event.began)
                return
            if overlap >= _SOME or (is_too_long and overlap > 0):
                self.report(f"{workers} gave some of the same samples", event.began, is_note=not is_too_long)
                return

    @on(BatchSplit)
    def _split(self, event: BatchSplit) -> None:
        self._splits_batches = True

    @on(StepInput)
    def _keep_input(self, event: StepInput) -> None:
        self._inputs.append(event)

    @on(Replica)
    def _keep_start(self, event: Replica) -> None:
        self._replica = self._replica or replace(event, history=event.history[:1])

    def share(self) -> _Share:
        epoch = self._first_epoch
        batches = round(epoch.batches / epoch.backward_passes) if epoch and epoch.backward_passes else 1
        return _Share(self._replica, list(self._trained.values()), self._splits_batches, tuple(self._inputs), batches)

    def compare(self, shares: Mapping[int, _Share]) -> None:
        ranks = _ranks_with_own_batches(shares)
        for one, other in combinations(ranks[:_MOST_COMPARED], 2):
            for first, second in zip(shares[one].datasets, shares[other].datasets, strict=False):
                if not (first.samples and second.samples):
                    continue
                self.observed = True
                is_divided = shares[one].splits_batches or _take_turns(shares[one], shares[other], len(ranks))
                if first.size == second.size and not is_divided and _are_shared(first, second, len(ranks)):
                    is_monotonous = first.is_stream and len(set(_fingerprints(first.samples))) < _FEW
                    seen = f"ranks {one} and {other} trained on the same samples of {first.name}"
                    self.report(seen, first.when, is_note=is_monotonous or _is_a_side_set(first, shares[one]))
                    return
            if not shares[one].datasets and _have_same_inputs(shares[one].inputs, shares[other].inputs):
                # A model may share one batch out among the ranks by itself, so this is no proof.
                seen = f"ranks {one} and {other} gave the model the same inputs, step after step"
                self.report(seen, shares[one].inputs[0].when, is_note=True)
                return


def _take_turns(first: _Share, second: _Share, ranks: int) -> bool:
    """Return whether all ranks fetch all batches, and each trains on its share of them."""
    ours = {step.sums for step in first.inputs}
    is_apart = bool(ours) and ours.isdisjoint(step.sums for step in second.inputs)
    return first.batches_per_pass == ranks and is_apart


def _is_a_side_set(dataset: _Trained, share: _Share) -> bool:
    """Return whether a far larger dataset is divided, as the unlabelled one is beside a few labelled samples."""
    divided = [other.size or 0 for other in share.datasets if other.shared_by > 1]
    return dataset.size is not None and dataset.shared_by == 1 and max(divided, default=0) >= _LARGER * dataset.size


def _have_same_inputs(first: Sequence[StepInput], second: Sequence[StepInput]) -> bool:
    ours = [step.sums for step in first]
    return len(set(ours)) >= _FEW and ours == [step.sums for step in second]


def _ranks_with_own_batches(shares: Mapping[int, _Share]) -> list[int]:
    """Return the ranks that train one model on different data. Of those that split its layers, one stands for all."""
    replicas = {rank: share.replica for rank, share in sorted(shares.items()) if share.replica}
    leader = next(iter(replicas.values()), None)
    return [
        rank
        for rank, replica in replicas.items()
        if leader and are_replicas(leader, replica) and rank == min(replica.same_batch_as, default=rank)
    ]


def _are_shared(first: _Trained, second: _Trained, ranks: int) -> bool:
    if first.is_stream:
        ours = _fingerprints(first.samples)
        theirs = _fingerprints(second.samples)
        has_same_labels = _are_same_by_no_chance(_labels(first.samples), _labels(second.samples))
        return _overlap(ours, theirs) >= _MOSTLY or has_same_labels or _are_same(ours, theirs)
    own = {sample.position: sample for sample in first.samples}
    other = {sample.position: sample for sample in second.samples}
    if first.replaces or len(own) < len(first.samples):
        return first.samples == second.samples and len(first.samples) >= _FEW
    both = sorted(own.keys() & other.keys())
    if first.shared_by == ranks:  # The datasets are the same, whatever augmentation does to their contents.
        return len(both) >= ranks
    has_same_labels = _are_same_by_no_chance([own[at].label for at in both], [other[at].label for at in both])
    if len(both) >= _MOSTLY * len(own) and has_same_labels:
        return True
    # Each rank may have a dataset of its own, with the same indices.
    common = [own[at].fingerprint for at in both if own[at].fingerprint == other[at].fingerprint]
    return len(set(common)) > 1 and len(common) >= max(ranks, _MOSTLY * min(len(own), len(other)))


def _fingerprints(samples: list[_Sample]) -> list[int]:
    return [sample.fingerprint for sample in samples]


def _labels(samples: list[_Sample]) -> list[int]:
    return [sample.label for sample in samples]


def _are_same(first: Sequence[int], second: Sequence[int]) -> bool:
    shared = min(len(first), len(second))
    return first[:shared] == second[:shared] and len(set(first[:shared])) > 1


def _are_same_by_no_chance(first: Sequence[int], second: Sequence[int]) -> bool:
    """Return whether labels agree tellingly. Made-up ones may go in a cycle, and rare ones agree anywhere."""
    if not _are_same(first, second):
        return False
    shared = first[: len(second)]
    is_cycle = any(shared[period:] == shared[:-period] for period in range(1, len(shared) // 2 + 1))
    changes = sum(one != other for one, other in pairwise(shared))
    return changes >= _TELLING and not is_cycle


def _overlap(first: Sequence[int], second: Sequence[int]) -> float:
    """Return the share of the smaller that is in the larger. It is 0 where equal samples are common within either."""
    if any(len(set(samples)) < max(3, _VARIED * len(samples)) for samples in (first, second)):
        return 0.0
    return len(set(first) & set(second)) / min(len(set(first)), len(set(second)))
