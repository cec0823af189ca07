"""Weights alone may be loaded to fine-tune. With the optimizer's state, the run goes on, and so must its schedule."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import isclose

from conformance.watching.bounds import forget_oldest
from conformance.watching.check import Check, Finding, on
from conformance.watching.events import SchedulerMade, SchedulerStep, When
from conformance.watching.measures.intents import Intent
from conformance.watching.measures.numbers import ScaleUpdate
from conformance.watching.measures.parameters import Rate
from conformance.watching.measures.state import (
    FileRead,
    FirstStep,
    OptimizerLoad,
    SavedOptimizer,
    ScalerLoad,
    WeightsLoad,
)

_JUMP = 0.1
_LEAP = 1.5


@dataclass
class _Resumed:
    saved_rate: float
    first_rate: float
    file: FileRead
    when: When
    has_updated: bool = False
    restarted: SchedulerMade | None = None
    """A scheduler that has then made its first step."""
    rate_after: float | None = None
    has_counted_on: bool = False
    is_settled: bool = False


@dataclass
class _ByHand:
    """A restored optimizer whose rate no scheduler of torch's has set."""

    saved_rate: float
    when: When
    first_rate: float | None = None


class ResumedWhole(Check):
    id = "state/resumed_whole"
    holds = "A run that resumes restores the state that belongs to its weights."
    needs = "a checkpoint with an optimizer's state, read by `torch.load`"
    fails_when = "The optimizer is restored, and the schedule starts again although the checkpoint has its state"
    sound = (
        "A schedule that is moved on by hand. An optimizer's or a scaler's saved state that stays unused is a note, as "
        "are a rate of your own making that starts again, and a second cycle after a whole first one"
    )
    harm = "The resumed run has other rates or other momentum, so it is another run."
    fix = "Save and load the `state_dict()` of the optimizer and of the scheduler, once both are made."

    def set_up(self) -> None:
        self._files: dict[tuple[float | None, int], FileRead] = {}
        """By the rate and the number of parameters of an optimizer in them."""
        self._latest_file: FileRead | None = None
        self._weights_from: tuple[FileRead, When] | None = None
        self._has_loaded_weights = False
        self._without_weights: When | None = None
        """Where an optimizer was restored, if no module has been."""
        self._has_loaded_scaler = False
        self._without_scaler: When | None = None
        """Where an optimizer was restored from a file that has a scaler's state too."""
        self._never_saved: dict[int, tuple[str, When]] = {}
        """The new optimizers of weights whose file has a schedule, and no optimizer."""
        self._loaded: dict[int, None] = {}
        self._resumed: dict[int, _Resumed] = {}
        """By the optimizer's number, like the two tables above."""
        self._by_hand: dict[int, _ByHand] = {}
        self._schedulers: dict[int, SchedulerMade] = {}

    @on(FileRead)
    def _read(self, event: FileRead) -> None:
        self._latest_file = event
        self._files |= {(saved.rate, saved.parameters): event for saved in event.optimizers}
        forget_oldest(self._files)

    @on(WeightsLoad)
    def _load_weights(self, event: WeightsLoad) -> None:
        self._has_loaded_weights = True
        self._without_weights = None
        if event.follows_a_file:
            self._weights_from = None
            if self._latest_file is not None and not event.missing and not event.unexpected:
                self._weights_from = self._latest_file, event.when
            self._latest_file = None

    @on(OptimizerLoad)
    def _load_optimizer(self, event: OptimizerLoad) -> None:
        saved = event.saved
        file = self._files.get((saved.rate, saved.parameters))
        has_begun = saved.has_state or (file is not None and file.has_schedule) or _has_decayed(saved)
        if file is None or saved.rate is None or not has_begun:
            return
        self.observed = True
        self._loaded[event.updater.number] = None
        if file.has_scaler:
            self._without_scaler = event.when
        if file.has_weights and not self._has_loaded_weights:
            self._without_weights = event.when
        if saved.first_rate is not None:
            self._resumed[event.updater.number] = _Resumed(saved.rate, saved.first_rate, file, event.when)
        elif saved.rate:
            self._by_hand[event.updater.number] = _ByHand(saved.rate, event.when)
        forget_oldest(self._by_hand)
        forget_oldest(self._loaded)
        forget_oldest(self._resumed)

    @on(ScalerLoad)
    def _load_scaler(self, event: ScalerLoad) -> None:
        self._has_loaded_scaler = True

    @on(ScaleUpdate)
    def _scaled(self, event: ScaleUpdate) -> None:
        if self._without_scaler is not None and not self._has_loaded_scaler:
            seen = "the optimizer was restored, and the scaler began afresh though the file has its state"
            self.report(seen, self._without_scaler, is_note=True, times=0, fix="Load the scaler's state too.")
        self._without_scaler = None

    @on(FirstStep)
    def _first_step(self, event: FirstStep) -> None:
        resumed = self._resumed.get(event.updater.number)
        if resumed is not None and (not resumed.saved_rate or resumed.first_rate != event.settings.first_rate):
            del self._resumed[event.updater.number]  # The saved schedule is over, or a new stage has its own rate.
        if self._without_weights is not None:
            seen = f"{event.updater.name} was restored, and no module loaded the weights that were saved with it"
            self.report(seen, self._without_weights, is_note=True, times=0, fix="Load the model's state too.")
        if self._weights_from is None or event.settings.has_state or event.updater.number in self._loaded:
            return
        file, when = self._weights_from
        if file.has_schedule and not file.optimizers and "SGD" not in event.updater.name:
            self._never_saved[event.updater.number] = event.updater.name, when
            forget_oldest(self._never_saved)
        if any(saved.has_state and _are_alike(saved, event.settings) for saved in file.optimizers):
            seen = f"the weights were restored, and {event.updater.name} began afresh though the file has its state"
            self.report(seen, when, is_note=True, times=0)

    @on(SchedulerMade)
    def _made(self, event: SchedulerMade) -> None:
        if event.is_torchs:  # The state of any other is not known in a file, so only its rates tell.
            self._schedulers[event.number] = event
            forget_oldest(self._schedulers)

    @on(Rate)
    def _rate(self, event: Rate) -> None:
        if event.updater.number in self._by_hand:
            self._judge_rate_by_hand(event)
        if resumed := self._resumed.get(event.updater.number):
            resumed.has_updated = True
            if resumed.restarted is not None and resumed.rate_after is None:
                resumed.rate_after = event.rate

    def _judge_rate_by_hand(self, event: Rate) -> None:
        """Find a rate that leaps away from the saved one, and then heads back to it. A new stage keeps its own."""
        resumed = self._by_hand[event.updater.number]
        first = resumed.first_rate
        if first is None:
            resumed.first_rate = event.rate
        if first is None or event.rate == first:
            return
        del self._by_hand[event.updater.number]
        saved = resumed.saved_rate
        has_scheduler = any(made.optimizer == event.updater.number for made in self._schedulers.values())
        warms_up = first < min(event.rate, saved / _LEAP)
        decays = first > max(event.rate, saved * _LEAP)
        if (warms_up or decays) and not has_scheduler:
            seen = f"the optimizer was restored with a rate of {saved:.3g}, and its schedule began again at {first:.3g}"
            self.report(
                seen, resumed.when, is_note=True, fix="Save the step that the rate follows from, and go on there."
            )

    @on(SchedulerStep)
    def _stepped(self, event: SchedulerStep) -> None:
        made = self._schedulers.get(event.number)
        if made is not None and (fresh := self._never_saved.pop(made.optimizer, None)) and event.position:
            seen = (
                f"the weights and the schedule were restored, and {fresh[0]} began afresh, as its state was not saved"
            )
            self.report(seen, fresh[1], is_note=True, times=0)
        resumed = None if made is None else self._resumed.get(made.optimizer)
        if made is None or resumed is None or not resumed.has_updated or resumed.is_settled:
            return
        if resumed.restarted is None:
            resumed.restarted = made if event.position == 0 else None
            resumed.is_settled = event.position != 0
        elif resumed.restarted is made:
            resumed.has_counted_on = event.position == 1
            resumed.is_settled = True

    def findings(self) -> Iterator[Finding]:
        yield from super().findings()
        for resumed in list(self._resumed.values()):
            made = resumed.restarted
            if made is None or resumed.rate_after is None or (resumed.is_settled and not resumed.has_counted_on):
                continue
            own = [saved.position for saved in resumed.file.schedules if made.settings <= saved.settings]
            if own == [0] and resumed.file.has_schedule:
                continue  # It was still waiting for its turn.
            # A scheduler of another class begins a new phase, and so does one whose whole length has been run.
            is_in_the_file = any(own) and not _has_run_out(made, max(own))
            seen = f"the optimizer was restored, and {made.name} began again at its first step"
            when = resumed.when.at(resumed.when.place or made.when.place)
            if not isclose(resumed.rate_after, resumed.saved_rate, rel_tol=_JUMP) and made.needs_position:
                seen += f": the rate went from {resumed.saved_rate:.3g} to {resumed.rate_after:.3g}"
                finding = Finding(seen, when, is_note=not (is_in_the_file and resumed.has_counted_on))
                yield finding.excused_by(self.name_for(Intent.NEW_SCHEDULE))
            elif made.needs_position and resumed.has_counted_on and made.name != "LambdaLR":
                yield Finding(seen, when, is_note=not is_in_the_file).excused_by(self.name_for(Intent.NEW_SCHEDULE))


def _has_run_out(made: SchedulerMade, position: int) -> bool:
    return made.length is not None and position >= made.length - made.is_for_steps


def _has_decayed(saved: SavedOptimizer) -> bool:
    return bool(saved.rate) and saved.first_rate not in (None, saved.rate)


def _are_alike(saved: SavedOptimizer, new: SavedOptimizer) -> bool:
    """Return whether both have the same settings. Fine-tuning mostly has another rate."""
    return saved.parameters == new.parameters and (saved.first_rate or saved.rate) == (new.first_rate or new.rate)
