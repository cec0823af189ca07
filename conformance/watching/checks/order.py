from collections import Counter
from itertools import pairwise

from conformance.watching.bounds import forget_oldest
from conformance.watching.check import Check, on
from conformance.watching.checks._graph import whole_loss
from conformance.watching.events import Pass, PassEnd, PassStart
from conformance.watching.measures.graph import LossGraph
from conformance.watching.measures.samples import Cycled, FirstBatch, SamplesGiven
from conformance.watching.measures.state import OptimizerLoad
from conformance.watching.words import counted

_TELLING = 4
"""So many distinct samples do not open two shuffles alike by chance."""
_FEWEST_SAMPLES = 32
_FEWEST_BATCHES = 4
_FEW = 256
_FEWEST_ROWS = 8
_FEWEST_GRAPHS = 8
_MOST_GRAPHS = 12


class SampleOrder(Check):
    id = "samples/order"
    holds = "Training sees all its samples in a mixed order, and a shuffle gives a new one each time."
    needs = "a `DataLoader` that trains, with tensors on the CPU"
    fails_when = "A loader with `shuffle=True` opens two epochs with the same batch, as after seeding anew"
    sound = (
        "A run that is repeated with a new or restored optimizer. Samples that are sorted by label, or few and "
        "repeated, are a note, as is `itertools.cycle` over a shuffled loader"
    )
    harm = "Every epoch has the same batches, the same augmentations and the same dropout."
    fix = "Seed once, at the start. To seed an evaluation, use `torch.random.fork_rng`."

    def set_up(self) -> None:
        self._openings: dict[Pass, tuple[int, ...]] = {}
        self._previous: dict[int, tuple[PassEnd, tuple[int, ...]]] = {}
        """By source."""
        self._cycled: Pass | None = None
        self._has_loader = False
        self._classes: list[int | None] = []
        """For each of the first losses: the one class of all its targets, if they have only one."""

    @on(Cycled)
    def _cycle(self, event: Cycled) -> None:
        if event.loader.is_shuffled:
            self._cycled = event.loader

    @on(PassStart)
    def _begin_pass(self, event: PassStart) -> None:
        self._has_loader = True

    @on(LossGraph)
    def _judge_targets(self, event: LossGraph) -> None:
        """Find sorted samples in a loop that cuts its own batches."""
        if self._has_loader or len(self._classes) >= _MOST_GRAPHS:
            return
        loss, _ = whole_loss(event)
        is_plain = loss.kind == "NllLoss" and not loss.has_positions and len(loss.rows) >= _FEWEST_ROWS
        targets = {row[0] for row in loss.rows} if is_plain else set()
        self._classes.append(targets.pop() if len(targets) == 1 else None)
        alone = [label for label in self._classes if label is not None]
        # Batches of real and of made samples take turns.
        are_in_runs = sum(first != second for first, second in pairwise(alone[:_FEWEST_BATCHES])) <= 1
        if len(alone) >= max(_FEWEST_GRAPHS, len(self._classes) - 2) and len(set(alone)) > 1 and are_in_runs:
            seen = "nearly every batch has samples of only one class, so they are sorted by their label"
            self.report(seen, event.when, is_note=True, times=0, fix="Shuffle the samples in each epoch.")

    @on(OptimizerLoad)
    def _restart(self, event: OptimizerLoad) -> None:
        self._previous.clear()  # A trial may begin from a saved state, and with the same seed.

    @on(FirstBatch)
    def _opening(self, event: FirstBatch) -> None:
        self._openings[event.loader] = event.rows
        forget_oldest(self._openings)

    @on(PassEnd)
    def _end_pass(self, event: PassEnd) -> None:
        if event.loader is self._cycled and event.is_exhausted and event.is_trained:
            seen = f"`itertools.cycle` keeps the batches of {event.loader.name}, and never shuffles or augments anew"
            self.report(seen, event.loader.when, is_note=True, times=0, fix="Loop over the loader itself again.")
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
