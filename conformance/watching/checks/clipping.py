from collections import deque
from collections.abc import Iterator
from math import isfinite, sqrt
from statistics import median

from conformance.watching.check import Check, Finding, on
from conformance.watching.measures.course import Pulse
from conformance.watching.measures.numbers import MEASURING, ClampMissed, ClampScaled, Clip, ClipOfOthers
from conformance.watching.measures.parameters import Census
from conformance.watching.measures.state import FirstStep

_FEWEST = 4
_ENOUGH = 16
_SCALED = 100
"""A limit that is this far below the scale was not meant for scaled gradients."""
_FAR_ABOVE = 10
_FAR_ABOVE_FOR_ADAM = 50
"""An optimizer that normalizes its updates hardly feels an even cut."""
_MOST_VALUES = 0.75
"""Of the norm that gradients have when each value is at the limit. More than half of them must be near it."""


class Clipping(Check):
    id = "outcome/clipping"
    holds = "Clipping limits the gradients that the next update takes, at their true size."
    needs = "one of torch's clipping functions"
    fails_when = (
        "Gradients are clipped while a scaler's factor is on them, only when no update can follow, or to a limit "
        "below 0"
    )
    sound = (
        "A limit that is scaled too, reading the norm. Cutting every step to a small share is a note, as are clipping "
        "another optimizer's parameters, and a `grad.clamp_` that reaches no gradients, or scaled ones"
    )
    harm = "The updates are far smaller than the rate says, or are not limited at all."
    fix = "Clip between `backward()` and `step()`, after `scaler.unscale_(optimizer)`, to a limit near the usual norm."

    def set_up(self) -> None:
        self._in_vain: list[Clip] = []
        self._with_effect = 0
        self._has_backward_passes = False
        self._latest: deque[Clip] = deque(maxlen=4 * _ENOUGH)
        self._is_adaptive = False
        self._of_values: Clip | None = None
        self._sizes: dict[int, int] = {}
        """By the updater's number, how many values get gradients."""
        self._are_at_the_limit: deque[bool] = deque(maxlen=_ENOUGH)

    @on(FirstStep)
    def _first_step(self, event: FirstStep) -> None:
        self._is_adaptive |= "SGD" not in event.updater.name

    @on(Pulse)
    def _pulse(self, event: Pulse) -> None:
        self._has_backward_passes = event.backward_passes > 0
        if self._of_values is not None and event.gradient_norm is not None and len(self._sizes) == 1:
            highest = self._of_values.limit * sqrt(sum(self._sizes.values()))
            self._are_at_the_limit.append(_MOST_VALUES * highest < event.gradient_norm < 1.01 * highest)

    @on(Census)
    def _census(self, event: Census) -> None:
        if self._of_values is not None and len(self._sizes) < 2:
            self._sizes[event.updater.number] = sum(account.size for account in event.accounts if account.gradients)

    @on(Clip)
    def _clip(self, event: Clip) -> None:
        self.observed = True
        has_cut = event.norm is None or (isfinite(event.norm) and event.norm > event.limit)
        if event.limit < 0 and event.has_new_gradients and event.norm:
            seen = f"gradients were clipped to {event.limit:g}, which turns them round"
            self.report(seen, event.when, times=0, fix="To turn clipping off, leave the call out.")
        elif event.scale > _SCALED * max(event.limit, 0.1) and has_cut:
            seen = f"gradients were clipped to {event.limit:g} while the scaler's factor was still on them"
            self.report(seen, event.when, times=0)
        elif event.has_new_gradients and event.norm != 0:
            self._with_effect += 1
            if event.norm is None:
                self._of_values = event
            if event.norm is not None and isfinite(event.norm) and event.scale == 1 and event.limit > 0:
                self._latest.append(event)
        elif event.limit < MEASURING and len(self._in_vain) < _ENOUGH:
            self._in_vain.append(event)

    @on(ClipOfOthers)
    def _of_others(self, event: ClipOfOthers) -> None:
        seen = f"this clips other parameters than those of the {event.updater.name} that steps next"
        self.report(seen, event.when, is_note=True, times=0, fix="Give it the parameters of that optimizer.")

    @on(ClampMissed)
    def _clamp_missed(self, event: ClampMissed) -> None:
        seen = "this clamps no gradient that an update takes"
        if event.has_reached_the_first:
            seen = "this clamps the gradients of only the first update"
        fix = "Loop over the trained model's `parameters()`, anew before each step."
        self.report(seen, event.when, is_note=True, times=0, fix=fix)

    @on(ClampScaled)
    def _clamp_scaled(self, event: ClampScaled) -> None:
        seen = "this clamps gradients while the scaler's factor is still on them"
        self.report(seen, event.when, is_note=True, times=0)

    def findings(self) -> Iterator[Finding]:
        yield from super().findings()
        if len(self._in_vain) >= _FEWEST and self._has_backward_passes:
            last = self._in_vain[-1]
            if last.has_new_gradients and self._with_effect <= 1:  # A generator of parameters serves only once.
                fix = "Give it the trained model's `parameters()`, anew at each call."
                seen = "clipping found no gradients in what it was given, or only zeros"
                yield Finding(seen, last.when, is_note=True, fix=fix)
            elif not self._with_effect:
                yield Finding("clipping comes after the update, or before the backward pass", self._in_vain[0].when)
        if self._of_values is not None and sum(self._are_at_the_limit) == _ENOUGH:
            seen = f"most values of every step's gradients are clipped to {self._of_values.limit:g}"
            yield Finding(f"{seen}, so little more than their signs is left", self._of_values.when, is_note=True)
        latest = list(self._latest)
        ratios = [(clip.norm or 0.0) / clip.limit for clip in latest]
        far_above = _FAR_ABOVE_FOR_ADAM if self._is_adaptive else _FAR_ABOVE
        if len(ratios) >= _ENOUGH and min(ratios) > 1 and median(ratios) >= far_above:
            seen = f"every step is clipped, from a usual norm of {median(ratios) * latest[-1].limit:.3g}"
            yield Finding(f"{seen} to {latest[-1].limit:g}", latest[0].when, is_note=True)
