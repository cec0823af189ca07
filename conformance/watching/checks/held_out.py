"""Scoring the training set is sound. A set that is partly trained on, or that is meant to be held out, is not."""

from functools import reduce
from itertools import pairwise
from math import hypot, inf
from operator import or_

from conformance.watching.bounds import forget_oldest
from conformance.watching.check import Check, Finding, on
from conformance.watching.events import Pass, PassEnd, Shape
from conformance.watching.measures.intents import Intent
from conformance.watching.measures.samples import InputScale, SamplesGiven, UnusedLoader

_FEWEST_ROWS = 16
_FEWEST_SHARED = 4
_MANY_CLASSES = 10
_NOTICEABLE = 0.01
_SOME = 0.05
_MUCH = 0.1
_HALF = 0.5
_NEARLY_ALL = 0.9
_OTHER_SPREAD = 2.5
_OTHER_UNITS = 30
_RAW = 10
_MASKING = 1000
"""Larger values may be those that a mask adds."""
_OTHER_MEAN = 1.5
"""In standard deviations."""
_FIXES = {
    "trained": "Make no update while validating or testing.",
    "random": "Give the validation set the preprocessing alone.",
    "drift": "Copy a sample before you change it in `__getitem__`, in a transform or in `collate_fn`.",
    "uneven": "Evaluate each sample once: without `drop_last` and replacement, and with any padding taken off.",
    "scale": "Normalize all splits alike, with the statistics of the training set.",
}


class HeldOut(Check):
    id = "samples/held_out"
    holds = "A model is validated on new samples, which are prepared like those that it was trained on."
    needs = "a `DataLoader` that trains and another that evaluates, with tensors on the CPU"
    fails_when = "A tenth or more of a validation or test set, and not all of it, was trained on"
    sound = (
        "Scoring the training set, a new model for each fold. Validating on nothing but trained samples is a note, as "
        "are inputs that are random or on another scale, and an evaluation that drops or repeats samples"
    )
    harm = "The score says little about new data, and so do early stopping and the best checkpoint."
    fix = "Split once, before any oversampling, and make a new model for each fold."

    def set_up(self) -> None:
        self._trained: dict[Pass, SamplesGiven] = {}
        self._evaluated: dict[int, SamplesGiven] = {}
        """By source, like the next."""
        self._told: set[tuple[int, str]] = set()
        self._has_scored_training_set = False
        self._has_evaluated_others = False
        self._trained_passes: dict[Pass, None] = {}
        """With those whose samples cannot be told apart."""
        self._given: dict[tuple[int, int, Shape], list[InputScale]] = {}
        """By their key. Its gauge takes only a few looks."""

    @on(SamplesGiven)
    def _samples(self, event: SamplesGiven) -> None:
        if event.is_trained:
            self._trained[event.loader] = event
            forget_oldest(self._trained, 32)
            self._judge_training(event)
            self._judge_drift(event)
            return
        trained = [samples for samples in self._trained.values() if samples.weights == event.weights]
        if trained and len(event.rows) >= _FEWEST_ROWS and event.loader.stage != "predict":
            self.observed = True
            self._judge_overlap(event, trained)
            self._judge_split(event, trained)
            self._judge_scale(event, trained)
            self._judge_repeat(event)
            if not any(samples.loader.source == event.loader.source for samples in trained):
                self._judge_count(event)

    @on(InputScale)
    def _input_scale(self, event: InputScale) -> None:
        self._given.setdefault(event.key, []).append(event)

    @on(PassEnd)
    def _end_pass(self, event: PassEnd) -> None:
        """Judge what the model itself was given, since a loop may scale the batches of only one of its passes."""
        if event.is_trained:
            self._trained_passes[event.loader] = None
            forget_oldest(self._trained_passes)
            return
        read = [self._evaluated.get(event.loader.source), *self._trained.values()]
        are_typical = not any(_opens_untypically(samples) for samples in read if samples is not None)
        for (_, position, _), given in self._given.items():
            trained = [scale for scale in given if scale.has_grad and scale.loader in self._trained_passes]
            evaluated = [scale for scale in given if scale.loader is event.loader]
            # A further input may be a mask, a level of noise or a target, and those differ on purpose.
            differ = _has_other_scale if are_typical and not position else _has_other_units
            are_apart = all(differ(one, other) for one in trained for other in evaluated)
            if len(trained) > 1 and len(evaluated) > 1 and are_apart and event.loader.stage != "predict":
                seen = f"{evaluated[0].name} is given {_scale(evaluated[0])} in evaluation"
                self._tell("scale", f"{seen}, and had {_scale(trained[-1])} in training", evaluated[0], is_note=True)

    @on(UnusedLoader)
    def _unused(self, event: UnusedLoader) -> None:
        if self._has_scored_training_set and not self._has_evaluated_others:
            seen = "this loader was never read, and every evaluation was on the training samples"
            self.report(seen, event.when, is_note=True, times=0, fix="Evaluate on this loader.")

    def _judge_training(self, trained: SamplesGiven) -> None:
        others = [samples for samples in self._trained.values() if samples.weights == trained.weights]
        if trained.is_named_held_out and not all(samples.is_named_held_out for samples in others):
            seen = f"the model was also trained on {trained.loader.name}, which is named as held out"
            self._tell("trained", seen, trained, is_note=True)

    def _judge_drift(self, trained: SamplesGiven) -> None:
        loader = trained.loader
        first = next(samples for samples in self._trained.values() if samples.loader.source == loader.source)
        is_alike = first.loader.size == loader.size and first.axes == trained.axes and not loader.sampler
        has_enough = min(len(first.rows), len(trained.rows)) >= _FEWEST_ROWS
        if is_alike and has_enough and not loader.is_stream and _has_other_scale(first, trained):
            seen = f"the inputs from {loader.name} had {_scale(first)} in one epoch, and {_scale(trained)} in the next"
            self._tell("drift", seen, trained, is_note=True)

    def _judge_count(self, evaluated: SamplesGiven) -> None:
        loader = evaluated.loader
        if not loader.size or loader.is_stream:
            return
        left = loader.size // loader.shared_by % (loader.batch_size or 1) * loader.shared_by
        uneven = min(loader.size % loader.shared_by, -loader.size % loader.shared_by)
        if loader.replaces:
            seen = "draws its samples with replacement, so it repeats some and misses others"
        elif loader.drops_last and not loader.sampler and left >= _NOTICEABLE * loader.size:
            seen = f"has `drop_last`, so it leaves out {left:,} of its {loader.size:,} samples"
        elif uneven >= _NOTICEABLE * loader.size and loader.stage != "val":
            seen = f"shares {loader.size:,} samples between {loader.shared_by} ranks, so it repeats or drops some"
        else:
            return
        self._tell("uneven", f"the evaluation on {loader.name} {seen}", evaluated, is_note=True)

    def _judge_repeat(self, evaluated: SamplesGiven) -> None:
        """Look for evaluation samples that differ from one pass to the next.

        Tokens are left alone, since masking them at random is a task and no augmentation.
        """
        loader = evaluated.loader
        earlier = self._evaluated.get(loader.source)
        self._evaluated[loader.source] = evaluated
        forget_oldest(self._evaluated)
        if earlier is None or not (loader.is_in_order and earlier.loader.is_in_order) or evaluated.spread is None:
            return
        pairs = list(zip(earlier.rows, evaluated.rows, strict=False))
        is_changed = sum(first != second for first, second in pairs) >= _MUCH * len(pairs)
        if is_changed and earlier.loader.size == loader.size and earlier.batch_size == evaluated.batch_size:
            seen = f"the samples of {loader.name} are others in each evaluation, as with a random augmentation"
            self._tell("random", seen, evaluated, is_note=True)

    def _tell(self, kind: str, seen: str, evaluated: SamplesGiven | InputScale, *, is_note: bool) -> None:
        if (evaluated.loader.source, kind) not in self._told:
            self._told.add((evaluated.loader.source, kind))
            self.report(seen, evaluated.when, is_note=is_note, fix=_FIXES.get(kind, ""))

    def _judge_overlap(self, evaluated: SamplesGiven, trained: list[SamplesGiven]) -> None:
        known = {row for samples in trained for row in samples.rows}
        own = set(evaluated.rows)
        shared = len(own & known)
        is_training_set = any(samples.loader.source == evaluated.loader.source for samples in trained)
        self._has_scored_training_set |= is_training_set and shared > 0
        self._has_evaluated_others |= not (is_training_set and shared)
        latest = max(reversed(trained), key=lambda samples: len(samples.rows))
        repeats = 1 - len(set(latest.rows)) / max(1, len(latest.rows))
        # Whole numbers, and few values, are equal by chance about as often between the sets as within one.
        is_fine = latest.spread is not None and not latest.is_coarse
        by_chance = 0.0 if is_fine and len(own) > _NEARLY_ALL * len(evaluated.rows) else 10 * repeats
        is_held_out = evaluated.is_named_held_out or evaluated.loader.stage in ("val", "test")
        if is_held_out and _shares_long_rows(evaluated, known):
            by_chance = 0.0
        if shared < _FEWEST_SHARED or shared / len(own) < by_chance:
            return
        covered = min(1.0, len(latest.rows) / (latest.loader.size or len(latest.rows)))
        is_exact = covered >= _NEARLY_ALL and latest.loader.size is not None
        share = shared / len(own) if is_exact else min(1.0, shared / len(own) / covered)
        is_partial = is_exact and share < _NEARLY_ALL and shared < _NEARLY_ALL * len(known)
        is_of_an_earlier_fold = share >= _NEARLY_ALL and own.isdisjoint(trained[-1].rows) and _overlap_as_folds(trained)
        if share < _SOME or not (is_held_out or is_partial or is_of_an_earlier_fold):
            return
        seen = (
            f"{shared:,} of {len(own):,} samples that were evaluated from {evaluated.loader.name} had been trained on"
        )
        if not is_exact:
            seen = f"at least {seen}"
        is_proven = is_held_out and is_partial and share >= _MUCH and repeats < 0.01 and latest.spread is not None
        finding = Finding(seen, evaluated.when, is_note=not is_proven).excused_by(self.name_for(Intent.PSEUDO_LABELS))
        self._tell("overlap", finding.seen, evaluated, is_note=finding.is_note)

    def _judge_split(self, evaluated: SamplesGiven, trained: list[SamplesGiven]) -> None:
        """Compare the rows of two subsets of one dataset, or of its twin, which no augmentation hides."""
        own = evaluated.split
        if own is None or not (evaluated.is_named_held_out or evaluated.loader.stage in ("val", "test")):
            return
        others = [samples.split for samples in trained if samples.split and samples.split.has_rows_of(own)]
        known = reduce(or_, (other.rows for other in others), 0)
        shared = (own.rows & known).bit_count()
        size = own.rows.bit_count()
        listings = [samples.split.listing for samples in trained if samples.split]
        if own.listing is not None and any(map(own.listing.is_part_of, listings)):
            shared = size
        if shared >= max(_FEWEST_SHARED, _SOME * size):
            seen = f"{shared:,} of the {size:,} samples of {evaluated.loader.name} are rows of its dataset"
            self._tell("overlap", f"{seen} that training reads too", evaluated, is_note=True)

    def _judge_scale(self, evaluated: SamplesGiven, trained: list[SamplesGiven]) -> None:
        alike = [samples for samples in trained if samples.axes == evaluated.axes and len(samples.rows) >= _FEWEST_ROWS]
        differ = _has_other_units if any(map(_misses_classes, [evaluated, *alike])) else _has_other_scale
        if alike and all(differ(evaluated, samples) for samples in alike):
            seen = f"the inputs from {evaluated.loader.name} have {_scale(evaluated)} in evaluation"
            self._tell("scale", f"{seen}, and had {_scale(alike[-1])} in training", evaluated, is_note=True)


def _overlap_as_folds(trained: list[SamplesGiven]) -> bool:
    """Return whether the latest training set has much of the first. One task after another has none."""
    latest = set(trained[-1].rows)
    return len(latest.intersection(trained[0].rows)) >= _MUCH * len(latest)


def _shares_long_rows(evaluated: SamplesGiven, known: set[int]) -> bool:
    """Return whether trained rows of many tokens recur, in a set that is not just a few rows again and again."""
    distinct = len(set(evaluated.rows))
    shared = len(evaluated.long_rows & known)
    return distinct > _HALF * len(evaluated.rows) and shared >= max(_FEWEST_SHARED, _SOME * distinct)


def _is_in_class_order(samples: SamplesGiven) -> bool:
    labels = samples.labels[: len(samples.rows)]
    changes = sum(first != second for first, second in pairwise(labels))
    return changes < len(set(labels)) <= _HALF * len(labels) and not samples.loader.is_shuffled


def _misses_classes(samples: SamplesGiven) -> bool:
    """Return whether only the first few classes of a set in class order were measured."""
    is_whole = len(samples.rows) >= _NEARLY_ALL * (samples.loader.size or inf)
    classes = set(samples.labels[: len(samples.rows)])
    return not is_whole and len(classes) < _MANY_CLASSES and _is_in_class_order(samples)


def _opens_untypically(samples: SamplesGiven) -> bool:
    """Return whether the scale of the first batches may not be that of the whole set."""
    if samples.spread is None:
        return _is_in_class_order(samples)
    return _misses_classes(samples) or not (samples.opens_typically or samples.loader.is_shuffled)


def _has_other_scale(first: SamplesGiven | InputScale, second: SamplesGiven | InputScale) -> bool:
    if first.mean is None or second.mean is None or not first.spread or not second.spread:
        return False
    narrow, wide = sorted((first.spread, second.spread))
    return wide >= _OTHER_SPREAD * narrow or abs(first.mean - second.mean) >= _OTHER_MEAN * wide


def _has_other_units(first: SamplesGiven | InputScale, second: SamplesGiven | InputScale) -> bool:
    """Return whether one is in raw units, such as pixels up to 255, and the other normalized."""
    small, large = sorted(hypot(scale.mean or 0, scale.spread or 0) for scale in (first, second))
    return bool(first.spread and second.spread) and _OTHER_UNITS * small <= large < _MASKING and large > _RAW


def _scale(samples: SamplesGiven | InputScale) -> str:
    return f"a mean of {samples.mean:.3g} and a deviation of {samples.spread:.3g}"
