"""A figure's name says which way it improves. For a scheduler, its values have to say so too."""

import re
from collections.abc import Iterator
from itertools import pairwise

from conformance.watching.bounds import forget_oldest
from conformance.watching.check import Check, Finding, on
from conformance.watching.events import PassEnd
from conformance.watching.measures.scores import Monitor, PlateauStep

_WORD = re.compile(r"[A-Z]?[a-z]+\d?|[A-Z]+\d?(?![a-z])")
_FALLING = frozenset(
    ["loss", "losses", "err", "error", "wer", "cer", "mse", "mae", "rmse", "nll", "ppl", "perplexity", "fid"]
)
_RISING = frozenset(
    [
        "acc",
        "accuracy",
        "f1",
        "auc",
        "auroc",
        "iou",
        "miou",
        "precision",
        "recall",
        "bleu",
        "rouge",
        "psnr",
        "r2",
        "reward",
    ]
)
_PATH = re.compile(r"""[\w.]+(\(\)[\w.]*|\[(-?\w+|"[^"]*"|'[^']*')\][\w.]*)*""")
"""A variable, with any attributes, keys and calls without arguments."""
_TURNING = frozenset(["neg", "negative", "inv", "inverse", "minus"])
_NEUTRAL = frozenset(
    ["item", "detach", "cpu", "data", "avg", "mean", "value", "compute", "epoch", "val", "valid", "validation", "test"]
)
"""Such a part of a name leaves it to the part before it to say what the figure is."""
_FEWEST_STEPS = 4
_MOSTLY = 0.75
_IN_AN_EPOCH = 8
_PATIENT = 50


class Direction(Check):
    id = "scores/direction"
    holds = "What waits for a figure to improve is given that figure, and knows which way is better."
    needs = "a `ReduceLROnPlateau` that steps, or a trainer's monitor for the best checkpoint or an early stop"
    fails_when = "`ReduceLROnPlateau` cuts the rate while a loss keeps falling, or an accuracy keeps rising"
    sound = (
        "A loss that rises, a negated score. A monitor whose mode goes against its name is a note, as is a plateau "
        "scheduler that is given a constant or the epoch, or is stepped with each batch"
    )
    harm = "The rate is cut, the run is stopped or a checkpoint is kept at the wrong moment."
    fix = 'Use `mode="max"` for a score and `mode="min"` for a loss, with each evaluation\'s own value.'

    def set_up(self) -> None:
        self._steps: dict[int, list[PlateauStep]] = {}
        """By the scheduler. Its gauge tells of only so many."""
        self._sizes: dict[int, None] = {}
        """Of the sets that were evaluated."""
        self._epoch_length = 0

    @on(Monitor)
    def _monitor(self, event: Monitor) -> None:
        rises = _rises_by_name(event.figure)
        self.observed |= rises is not None
        if rises is not None and rises != event.wants_more:
            seen = (
                f"{event.owner} takes the {'highest' if event.wants_more else 'lowest'} `{event.figure}` for the best"
            )
            self.report(seen, event.when, is_note=True, times=0)

    @on(PlateauStep)
    def _step(self, event: PlateauStep) -> None:
        steps = self._steps.setdefault(event.scheduler, [])
        if steps and steps[-1].rate < event.rate:  # Another scheduler has taken its place in memory.
            steps.clear()
        steps.append(event)
        self.observed |= len(steps) >= _FEWEST_STEPS

    @on(PassEnd)
    def _end_pass(self, event: PassEnd) -> None:
        if event.is_trained and event.is_complete:
            self._epoch_length = event.pulled
        elif event.is_complete and event.loader.size:
            self._sizes[event.loader.size] = None
            forget_oldest(self._sizes)

    def findings(self) -> Iterator[Finding]:
        yield from super().findings()
        for steps in list(self._steps.values()):
            if len(steps) >= _FEWEST_STEPS and (found := self._judge(list(steps))) is not None:
                yield found

    def _judge(self, steps: list[PlateauStep]) -> Finding | None:
        first = steps[0]
        values = [step.value for step in steps]
        cut = next((index for index, step in enumerate(steps) if step.rate < first.rate), None)
        if len(set(values)) == 1 and first.value not in (1, 100):
            return Finding(f"ReduceLROnPlateau was given {first.value:g} at all {len(steps)} steps", first.when, True)
        if all(later == earlier + 1 for earlier, later in pairwise(values)) and first.value in (0, 1):
            return Finding("ReduceLROnPlateau was given the number of the epoch for its figure", first.when, True)
        is_by_batch = all(later.updates - earlier.updates <= 1 for earlier, later in pairwise(steps))
        if is_by_batch and cut is not None and self._epoch_length >= _IN_AN_EPOCH and first.patience < _PATIENT:
            seen = f"ReduceLROnPlateau steps with each batch, so it cut the rate after {first.patience:g} noisy ones"
            return Finding(seen, steps[cut].when, True, "Step it once for each evaluation.")
        return self._judge_mode(steps[: None if cut is None else max(cut, _FEWEST_STEPS)], is_cut=cut is not None)

    def _judge_mode(self, steps: list[PlateauStep], *, is_cut: bool) -> Finding | None:
        first = steps[0]
        values = [step.value for step in steps]
        against = [later < earlier if first.wants_more else later > earlier for earlier, later in pairwise(values)]
        has_gone_against = values[-1] < values[0] if first.wants_more else values[-1] > values[0]
        if not has_gone_against or min(values) < 0:
            return None
        rises = _rises_by_name(first.figure) if first.is_logged else _rises_by_source(first.figure)
        is_named = rises is not None and rises != first.wants_more
        is_steady = sum(against) >= _MOSTLY * len(against)
        # Without a telling name, a loss that rises from the start would look like an accuracy, but for its values.
        looks_so = values[-1] < values[0] / 2 if first.wants_more else self._are_shares(values)
        is_suspect = rises is None and "-" not in first.figure and is_steady and looks_so
        if not is_named and not is_suspect:
            return None
        figure = f"`{first.figure}`" if first.figure else "its figure"
        seen = f"ReduceLROnPlateau waits for {figure} to {'rise' if first.wants_more else 'fall'}"
        seen += f", which improved from {values[0]:.3g} to {values[-1]:.3g}"
        if is_cut:
            seen += ", and has cut the rate"
        return Finding(seen, first.when, is_note=not (is_named and is_cut and all(against)))

    def _are_shares(self, values: list[float]) -> bool:
        """Return whether all values are counts of samples, as shares or in percent of a set that was evaluated."""
        wholes = [size / unit for size in list(self._sizes) for unit in (1, 100) if max(values) <= unit]
        wholes = [whole for whole in wholes if max(values) * whole >= 1]  # Tiny values are all near a count of 0.
        return any(all(abs(value * whole - round(value * whole)) < 0.01 for value in values) for whole in wholes)


def _rises_by_source(argument: str) -> bool | None:
    """As `_rises_by_name`, for the text of an argument. Arithmetic or a function may have turned a figure around."""
    argument = argument.strip().removeprefix("metrics=")
    if wrapped := re.fullmatch(r"(?:float|\w+\.mean)\((.*)\)", argument):
        argument = wrapped[1]
    return _rises_by_name(argument) if _PATH.fullmatch(argument) else None


def _rises_by_name(figure: str) -> bool | None:
    """Return whether a figure of this name is better the higher it is, or `None` if the name does not tell.

    Only the last part of a name counts, so `losses["dice"]` and `loss/accuracy` are no losses.
    """
    parts = [_words_in(part) for part in re.split(r"[./\[]", figure)]
    if any(words & _TURNING for words in parts) or re.search(r"^-|[ (\d]-[ a-zA-Z]|\d/", figure):
        return None
    words = next((words for words in reversed(parts) if words - _NEUTRAL), set())
    if words & _FALLING:
        return False
    return True if words & _RISING else None


def _words_in(text: str) -> set[str]:
    return {word.lower() for word in _WORD.findall(text)}
