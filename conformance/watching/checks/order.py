from collections import Counter
from itertools import pairwise

from conformance.watching.bounds import forget_oldest
from conformance.watching.check import Check, on
from conformance.watching.events import Pass, PassEnd
from conformance.watching.measures.samples import FirstBatch, SamplesGiven
from conformance.watching.words import counted

_TELLING = 4
"""So many distinct samples do not open two shuffles alike by chance."""
_FEWEST_SAMPLES = 32
_FEWEST_BATCHES = 4
_FEW = 256


class SampleOrder(Check):
    id = "samples/order"
    holds = "Training sees all its samples in a mixed order, and a shuffle gives a new one each time."
    needs = "a `DataLoader` that trains, with tensors on the CPU"
    fails_when = "A loader with `shuffle=True` opens two epochs with the same batch, as after seeding anew"
    sound = (
        "A run that is repeated with a new optimizer. Samples that are sorted by label, or few and repeated, are a note"
    )
    harm = "Every epoch has the same batches, the same augmentations and the same dropout."
    fix = "Seed once, at the start. To seed an evaluation, use `torch.random.fork_rng`."

    def set_up(self) -> None:
        self._openings: dict[Pass, tuple[int, ...]] = {}
        self._previous: dict[int, tuple[PassEnd, tuple[int, ...]]] = {}
        """By source."""

    @on(FirstBatch)
    def _opening(self, event: FirstBatch) -> None:
        self._openings[event.loader] = event.rows
        forget_oldest(self._openings)

    @on(PassEnd)
    def _end_pass(self, event: PassEnd) -> None:
        rows = self._openings.pop(event.loader, None)
        if rows is None or not event.is_trained:
            return
        self.observed = True
        earlier, earlier_rows = self._previous.get(event.loader.source, (event, ()))
        self._previous[event.loader.source] = event, rows
        forget_oldest(self._previous)
        is_next_epoch = earlier.trained_by == event.trained_by and earlier.began.epoch != event.began.epoch
        is_telling = len(set(rows)) >= _TELLING and (event.loader.size or 0) >= _FEWEST_SAMPLES
        if rows == earlier_rows and is_next_epoch and is_telling and event.pulled > 1:
            seen = f"{event.loader.name} was shuffled just as in the epoch before, so its generator is seeded anew"
            self.report(seen, event.began, times=0)

    @on(SamplesGiven)
    def _judge_variety(self, event: SamplesGiven) -> None:
        loader = event.loader
        if not event.is_trained or event.spread is None or loader.replaces or loader.sampler:
            return
        distinct = len(set(event.rows))
        if len(event.rows) >= _FEWEST_SAMPLES and distinct <= min(_FEW, len(event.rows) / 10):
            seen = f"one pass over {loader.name} gave the same {counted(distinct, 'sample')} again and again"
            self.report(seen, event.when, is_note=True, times=0, fix="See that the dataset reaches all of its data.")
        is_short = event.batch_size <= (loader.batch_size or 0) / 2 <= (loader.size or 0) / _FEWEST_BATCHES
        if is_short and len(event.labels) == len(event.rows):  # Packed samples have no label each.
            seen = f"the batches of {loader.name} have {event.batch_size} of their {loader.batch_size} samples"
            self.report(seen, event.when, is_note=True, times=0, fix="Have `collate_fn` hand on every sample.")

    @on(SamplesGiven)
    def _judge_labels(self, event: SamplesGiven) -> None:
        labels = event.labels
        if not event.is_trained or len(labels) < max(_FEWEST_SAMPLES, _FEWEST_BATCHES * event.batch_size):
            return
        self.observed = True
        classes = Counter(labels)
        changes = sum(first != second for first, second in pairwise(labels))
        changes_by_chance = len(labels) * (1 - sum((count / len(labels)) ** 2 for count in classes.values()))
        has_long_runs = len(labels) >= max(event.batch_size, _TELLING) * len(classes)
        is_sorted = changes < 2 * len(classes) and changes < changes_by_chance / 5
        if is_sorted and has_long_runs and (event.loader.is_in_order or event.loader.is_stream):
            seen = f"{event.loader.name} gives its samples sorted by their label, so most batches have only one"
            self.report(seen, event.when, is_note=True, times=0, fix="Pass `shuffle=True`, or shuffle the stream.")
