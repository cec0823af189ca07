"""Only the loop that has trained is judged. Another that runs the same model on the same data scores it."""

from collections.abc import Iterator
from dataclasses import dataclass

from conformance.watching.check import Check, Finding, on
from conformance.watching.checks._standstill import Standstill
from conformance.watching.events import Aspect, Pass, PassEnd, RunEnd
from conformance.watching.measures.course import Progress, Pulse
from conformance.watching.measures.parameters import Census, Rate

_FEWEST_BATCHES = 8
_FEWEST_PASSES = 2
_MOST = 0.9
_GAPS = 4
"""A pause has to be so many times as long as any that training has gone on from."""
_LONG = 256
"""So many batches without an update are too many for a window of accumulation."""
_BACK_TO_TRAINING = "Call `train()` after each evaluation, also after one in the middle of an epoch."


@dataclass
class _Pause:
    """The batches since the last update."""

    first: Progress
    latest: Progress
    batches: int = 0
    backward_passes: int = 0
    passes: int = 0
    """How many began in it."""


class TrainingLasts(Check):
    id = "outcome/training_lasts"
    holds = "A loop that has trained goes on training for as long as it runs."
    needs = "updates in a loop over a loader"
    fails_when = (
        "After an evaluation, a training loop that asks for the mode runs on in eval mode, with no backward pass or "
        "update"
    )
    sound = (
        "Scoring the training set, skipped batches, a warm-up without updates, measuring batch statistics. A loop that "
        "stops updating for another reason is a note, as are weights that stop changing for good"
    )
    harm = "The rest of the run costs its time, and teaches the model nothing."
    fix = "See what the backward pass and the optimizer's step depend on, and what changes that in the run."
    relies_on = frozenset({Aspect.UPDATES})

    def set_up(self) -> None:
        self._pause: _Pause | None = None
        self._longest_pause = 0
        self._loader: Pass | None = None
        self._batches = 0
        self._trained_in: Pass | None = None
        self._backward_passes = 0
        """In the long runs of batches that had updates, without the latest."""
        self._counted_batches = 0
        self._latest_long: Progress | None = None
        self._left_in_eval: list[Progress] = []
        """The first two pauses that an evaluation has begun or broken into."""
        self._batches_in_eval = 0
        self._standstill = Standstill()

    @on(Progress)
    def _progress(self, event: Progress) -> None:
        is_new_pass = event.loader is not self._loader
        self._loader = event.loader
        self._batches += event.batches
        if event.updates:
            self._note_training(event)
            return
        if self._pause is not None and event.when.step != self._pause.latest.when.step:
            self._end_pause()  # An update has come between two passes, or from another loop.
        pause = self._pause = self._pause or _Pause(event, event)
        pause.latest = event
        pause.batches += event.batches
        pause.backward_passes += event.backward_passes
        pause.passes += is_new_pass and event.loader is not self._trained_in
        if event.is_left_in_eval and event.has_grad and not event.backward_passes:
            self._note_left_in_eval(event)

    def _note_training(self, event: Progress) -> None:
        self.observed = True
        self._trained_in = event.loader
        self._end_pause()
        if event.batches >= _FEWEST_BATCHES:
            if self._latest_long is not None:
                self._backward_passes += self._latest_long.backward_passes
                self._counted_batches += self._latest_long.batches
            self._latest_long = event

    def _end_pause(self) -> None:
        if self._pause is not None:
            self._longest_pause = max(self._longest_pause, self._pause.batches)
            self._pause = None

    def _note_left_in_eval(self, event: Progress) -> None:
        if event.loader is not self._trained_in:
            return  # A whole pass in eval mode may score the training set.
        self._batches_in_eval += event.batches
        if len(self._left_in_eval) < 2 and all(other.evaluations != event.evaluations for other in self._left_in_eval):
            self._left_in_eval.append(event)

    @on(PassEnd)
    def _end_pass(self, event: PassEnd) -> None:
        if event.loader is self._loader and (found := self._judge_left_in_eval()) and not found.is_note:
            self.alarm_now()

    @on(Census)
    def _census(self, event: Census) -> None:
        self._standstill.note_census(event)

    @on(Rate)
    def _rate(self, event: Rate) -> None:
        self._standstill.note_rate(event)

    @on(Pulse)
    def _pulse(self, event: Pulse) -> None:
        self._standstill.note_pulse(event)

    @on(RunEnd)
    def _end_run(self, event: RunEnd) -> None:
        if self._pause is not None and event.when.step != self._pause.latest.when.step:
            self._end_pause()

    def findings(self) -> Iterator[Finding]:
        if not self.obstacle:
            yield from filter(None, [self._judge_left_in_eval() or self._judge_pause() or self._standstill.finding()])

    def _judge_left_in_eval(self) -> Finding | None:
        if self._batches_in_eval < _FEWEST_BATCHES:
            return None
        first = self._left_in_eval[0]
        seen = f"{first.name} stayed in eval mode after an evaluation, and at least {self._batches_in_eval:,} batches"
        seen += " of the training loop then led to no backward pass or update"
        is_proven = len(self._left_in_eval) > 1 and first.may_ask_for_mode
        return Finding(seen, first.when, is_note=not is_proven, fix=_BACK_TO_TRAINING)

    def _judge_pause(self) -> Finding | None:
        pause = self._pause
        if pause is None or pause.batches < max(_FEWEST_BATCHES, _GAPS * self._longest_pause):
            return None
        is_most_of_a_long_run = pause.batches >= max(_LONG, self._batches / 2) and pause.latest.has_grad
        if pause.passes < _FEWEST_PASSES and not is_most_of_a_long_run:
            return None
        seen = f"the loop that trained {pause.first.name} ran it on at least {pause.batches:,} more batches"
        if pause.backward_passes > pause.batches / 2:
            return Finding(f"{seen} from here on, with backward passes and no update", pause.first.when, is_note=True)
        if self._backward_passes < _MOST * self._counted_batches:
            return None  # It skips the batches that have nothing to teach, and by now that may be all.
        seen += " from here on, with no backward pass or update"
        if not (pause.latest.is_left_in_eval and pause.latest.has_grad):
            return Finding(seen, pause.first.when, is_note=True)
        # Each epoch's evaluation turns gradients off, so a loop that leaves them on is not meant to evaluate.
        is_proven = pause.latest.evaluations > pause.first.evaluations and pause.latest.may_ask_for_mode
        return Finding(f"{seen}: it has stayed in eval mode", pause.first.when, not is_proven, _BACK_TO_TRAINING)
