"""A backward pass is lost if all of its gradients are cleared unused. A GAN discards only a part of one."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from conformance.watching.bounds import KEPT, forget_oldest
from conformance.watching.check import Check, Finding, on
from conformance.watching.checks._last_batch import LastBatchOnly
from conformance.watching.events import (
    Aspect,
    Backward,
    Clear,
    Forward,
    GradientsHooked,
    GradientUse,
    OptimizerWaits,
    PassEnd,
    RunEnd,
    Update,
    Updater,
    When,
)
from conformance.watching.measures.graph import LossGraph
from conformance.watching.measures.parameters import Windows

_MOST_SIZES = 4
"""Windows of more sizes than these are meant to vary, as when they count tokens."""
_LONG_ENOUGH = 20
"""Steps that show a habit in a run that has no epochs to go by."""


class _Sequel(Enum):
    """What came after a backward pass was lost."""

    EMPTY_UPDATE = auto()
    UPDATE_ON_SAME_BATCH = auto()
    UPDATE_ON_LATER_BATCH = auto()
    UPDATE_IN_ANOTHER_PASS = auto()
    THE_END = auto()


class _Loss(NamedTuple):
    when: When
    cleared_at: str
    passes_before: int


@dataclass
class _Line:
    """The backward passes that one line of the user's starts."""

    passes: int = 0
    applied: int = 0
    lost: Counter[_Sequel] = field(default_factory=Counter)
    first_loss: dict[_Sequel, _Loss] = field(default_factory=dict)
    feeds_inputs: bool = False
    is_read_next: bool = False
    may_be_read_next: bool = False


@dataclass(eq=False)
class _Held:
    """A backward pass whose gradients are still on some parameters."""

    event: Backward
    line: _Line
    nth: int
    holders: int
    is_applied: bool = False
    cleared_at: str = ""

    def lose(self, sequel: _Sequel) -> None:
        self.line.lost[sequel] += 1
        self.line.first_loss.setdefault(sequel, _Loss(self.event.when, self.cleared_at, self.nth))


@dataclass
class _Idle:
    """An optimizer that has had gradients, and has not stepped yet."""

    optimizer: Updater
    since: When
    epochs_before: int
    passes: int = 0
    may_be_meant: bool = False


class GradientsApplied(Check):
    id = "effects/gradients_applied"
    holds = "An update uses each backward pass."
    needs = "a backward pass that reaches an optimizer's parameters"
    fails_when = "An optimizer never steps, or whole backward passes are repeatedly cleared before any update"
    sound = (
        "Accumulation, a GAN, an attack on the input, gradients that are copied out, a scaler's skipped step. Uneven "
        "windows are a note, as are a backward pass after the loop over the batches, one that a hook or a helper "
        "may read, and an idle optimizer whose gradients the program reads or whose `step()` is under an `if`"
    )
    harm = "The model learns nothing from those batches."
    fix = "Call `step()` after `backward()`, and `zero_grad()` only once a step has used the gradients."
    relies_on = frozenset({Aspect.GRADIENT_USE})

    def set_up(self) -> None:
        self._held: dict[int, list[_Held]] = {}
        """By parameter."""
        self._lines: dict[str, _Line] = {}
        self._lost: list[_Held] = []
        """Since the latest update."""
        self._idle: dict[int, _Idle | None] = {}
        """By an optimizer's number. `None` once it has stepped."""
        self._epochs = 0
        self._windows: Counter[int] = Counter()
        """By a number of backward passes, how many updates took so many."""
        self._first_windows: dict[int, When] = {}
        self._last_batch = LastBatchOnly()
        self._has_hooks = False

    @on(GradientsHooked)
    def _hooked(self, event: GradientsHooked) -> None:
        self._has_hooks = True

    @on(Forward)
    def _forward(self, event: Forward) -> None:
        self._last_batch.note_forward(event)

    @on(LossGraph)
    def _graph(self, event: LossGraph) -> None:
        self._last_batch.note_graph(event)

    @on(Backward)
    def _backward(self, event: Backward) -> None:
        if not event.parameters:
            return
        self.observed = True
        line = self._lines.setdefault(event.when.place, _Line())
        line.passes += event.times
        line.feeds_inputs |= event.feeds_inputs
        line.is_read_next |= event.is_read_next
        line.may_be_read_next |= event.may_be_read_next
        backward = _Held(event, line, line.passes, len(event.parameters))
        for parameter in event.parameters:
            held = self._held.setdefault(parameter, [])
            if len(held) < KEPT:
                held.append(backward)
        for optimizer in event.optimizers:
            if idle := self._idle.setdefault(optimizer.number, _Idle(optimizer, event.when, self._epochs)):
                idle.passes += 1
                idle.may_be_meant |= event.is_read_next and len(event.optimizers) == 1
        forget_oldest(self._lines)
        forget_oldest(self._held, max(KEPT, 2 * len(event.parameters)))
        forget_oldest(self._idle, max(KEPT, 2 * len(event.optimizers)))

    @on(OptimizerWaits)
    def _waits(self, event: OptimizerWaits) -> None:
        if idle := self._idle.get(event.number):
            idle.may_be_meant = True

    @on(Clear)
    def _clear(self, event: Clear) -> None:
        for parameter in event.parameters:
            for backward in self._held.pop(parameter, ()):
                backward.holders -= 1
                if not (backward.holders or backward.is_applied or event.in_closure) and len(self._lost) < KEPT:
                    backward.cleared_at = event.when.place
                    self._lost.append(backward)
                    self.doubt()

    @on(GradientUse)
    def _use(self, event: GradientUse) -> None:
        self._apply(event.parameters, event.optimizers)
        self._lost.clear()

    @on(Update)
    def _update(self, event: Update) -> None:
        applied = self._apply(event.parameters, (event.updater.number, *event.sharers))
        loaders = {event.loader, *(backward.event.loader for backward in applied)}
        for backward in self._lost:
            if not event.parameters:
                backward.lose(_Sequel.EMPTY_UPDATE)
            elif backward.event.loader not in loaders:
                backward.lose(_Sequel.UPDATE_IN_ANOTHER_PASS)
            elif event.loader and backward.event.batch == event.batch:
                backward.lose(_Sequel.UPDATE_ON_SAME_BATCH)
            else:
                backward.lose(_Sequel.UPDATE_ON_LATER_BATCH)
        self._lost.clear()

    def _apply(self, parameters: tuple[int, ...], optimizers: tuple[int, ...]) -> list[_Held]:
        self._idle.update(dict.fromkeys(optimizers))
        applied = [backward for parameter in parameters for backward in self._held.pop(parameter, ())]
        for backward in applied:
            if not backward.is_applied:
                backward.is_applied = True
                backward.line.applied += 1
        return applied

    @on(Windows)
    def _count_windows(self, event: Windows) -> None:
        if len(self._windows) <= _MOST_SIZES and "LBFGS" not in event.updater.name:  # Its steps call for more passes.
            self._windows[event.backward_passes] += event.updates
            self._first_windows.setdefault(event.backward_passes, event.when.at(event.updater.made_at))

    @on(PassEnd)
    def _end_pass(self, event: PassEnd) -> None:
        self._last_batch.note_end(event)
        self._epochs += event.is_trained and event.is_complete

    @on(RunEnd)
    def _end_run(self, event: RunEnd) -> None:
        if not event.succeeded:
            return
        for backward in self._lost:
            if backward.line.applied:  # A line that is never followed by an update measures gradients.
                backward.lose(_Sequel.THE_END)
        for idle in self._idle.values():
            if idle is None or idle.passes < 2:
                continue
            name = idle.optimizer.name
            if idle.optimizer.made_at:
                name = f"the {name} from {idle.optimizer.made_at}"
            had_time = self._epochs > idle.epochs_before or idle.passes >= _LONG_ENOUGH
            seen = f"{name} had gradients from {idle.passes} backward passes, and never stepped"
            may_be_meant = idle.may_be_meant and None in self._idle.values()  # Only beside one that has stepped.
            self.report(seen, idle.since, is_note=may_be_meant or not (had_time or self._lost))

    def findings(self) -> Iterator[Finding]:
        yield from filter(None, [self._last_batch.finding()])
        yield from super().findings()
        yield from self._judge_windows()
        for line in list(self._lines.values()):
            for sequel, lost in list(line.lost.items()):
                if line.feeds_inputs and sequel is not _Sequel.EMPTY_UPDATE:
                    continue  # An attack wants its input's gradient, and no other.
                if line.is_read_next and not line.applied and sequel is not _Sequel.EMPTY_UPDATE:
                    continue  # They are measured, as for a projection or a Fisher matrix.
                first = line.first_loss[sequel]
                seen = f"the gradients of {lost} of {line.passes} backward passes were cleared before any update"
                if first.cleared_at and first.cleared_at != first.when.place:
                    seen += f", at {first.cleared_at}"
                may_be_read = self._has_hooks or line.may_be_read_next
                may_be_measured = may_be_read and not line.applied and sequel is not _Sequel.EMPTY_UPDATE
                yield Finding(seen, first.when, is_note=may_be_measured or not _is_fault(line, sequel))

    def _judge_windows(self) -> Iterator[Finding]:
        """Look for updates that take uneven numbers of backward passes.

        A short window may end an epoch. A long one has taken in what the window before it left over.
        """
        windows = Counter(dict(self._windows))
        # A window counts the passes that were cleared too, though its update has not taken them.
        if not 1 < len(windows) <= _MOST_SIZES or any(line.lost for line in list(self._lines.values())):
            return
        usual = max(windows, key=lambda size: (windows[size], -size))
        longer = {size: updates for size, updates in windows.items() if usual < size < 2 * usual}
        if sum(longer.values()) >= max(2, windows.total() / 50):
            seen = f"updates took up to {max(longer)} backward passes where most took {usual}, as some were left over"
            fix = "Step at the end of each epoch too, or count the batches across epochs."
            yield Finding(seen, self._first_windows[max(longer)], is_note=True, fix=fix)


def _is_fault(line: _Line, sequel: _Sequel) -> bool:
    if sequel is _Sequel.EMPTY_UPDATE:
        return True
    # Gradients that are only measured, between two tasks or beside the training.
    if sequel is _Sequel.UPDATE_IN_ANOTHER_PASS or (sequel is _Sequel.UPDATE_ON_LATER_BATCH and not line.applied):
        return False
    # A step that is skipped now and then, for its loss, is no habit.
    lost = line.lost[sequel]
    is_habit = lost >= max(2, line.passes / 5)
    is_new_habit = lost >= max(_LONG_ENOUGH, (line.passes - line.first_loss[sequel].passes_before) / 5)
    return is_habit or is_new_habit
