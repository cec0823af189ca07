"""Observes learning rate schedulers: which are made, and which of them step.

It finds torch's by itself. An integration tells it of those that are an engine's handlers, and step by being called.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from math import inf
from typing import Any, NamedTuple
from weakref import ref

from torch.optim import lr_scheduler

from conformance.watching.bounds import KEPT, forget_oldest
from conformance.watching.events import SchedulerHandover, SchedulerMade, SchedulerStep, SchedulerWaits
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.guard import Arguments
from conformance.watching.runtime.places import here
from conformance.watching.runtime.static import attributes_of, class_name, defining_class, is_a, parts_of
from conformance.watching.sensors.optimizers import OptimizerSensor
from conformance.watching.sensors.updaters import Tracked, groups_of

_BASES = ("LRScheduler", "ReduceLROnPlateau", "SequentialLR", "ChainedScheduler")
"""The others call the first one's `__init__`."""
_WITHOUT_POSITION = (lr_scheduler.ExponentialLR, lr_scheduler.MultiplicativeLR, lr_scheduler.ReduceLROnPlateau)
_LENGTHS = ("T_max", "total_steps", "num_training_steps", "max_epochs", "max_iters", "max_steps")
"""The names under which schedulers, and the functions that Transformers gives `LambdaLR`, keep their length."""


class Plan(NamedTuple):
    """What a scheduler was made for. `SchedulerMade` describes the fields."""

    name: str
    is_for_steps: bool = False
    length: int | None = None
    turns_back: bool = False
    repeats: bool = False


@dataclass
class _Known:
    scheduler: Callable[[], Any]
    number: int
    first_epoch: object
    row: str
    place: str
    position_of: Callable[[Any], Any]
    has_stepped: bool = False
    called_early_at: int | None = None
    """A handler's position at its latest call before training began."""


class SchedulerSensor:
    def __init__(self, context: Context, optimizers: OptimizerSensor) -> None:
        self._context = context
        self._optimizers = optimizers
        self._numbers = count()
        self._known: dict[int, _Known] = {}
        """By the scheduler's id."""

    def attach(self) -> None:
        for name in _BASES:
            base = getattr(lr_scheduler, name)
            self._context.patcher.wrap(base, "__init__", lambda args, _: args, self._made, on_any_thread=True)

    def finish(self) -> None:
        for known in list(self._known.values()):
            if known.has_stepped:
                continue
            if known.called_early_at == 0:  # That one call has set the rate for the whole run.
                self._context.emit(SchedulerStep(known.number, position=0))
            elif _has_moved(known):
                self._context.emit(SchedulerStep(known.number))

    def idle(self) -> dict[int, str]:
        """Return, by their numbers, where those were made that have not stepped."""
        return {known.number: known.place for known in self._known.values() if not known.has_stepped}

    def number_of(self, scheduler: object) -> int | None:
        known = self._find(scheduler)
        return None if known is None else known.number

    def _find(self, scheduler: object) -> _Known | None:
        known = self._known.get(id(scheduler))
        return known if known is not None and known.scheduler() is scheduler else None

    def _made(self, args: Arguments, _: object, error: BaseException | None) -> None:
        if error is None:
            self.add(args[0])

    def add(self, scheduler: Any) -> None:
        """Follow one of torch's schedulers."""
        context = self._context
        if attributes_of(scheduler).get("optimizer") is None or self.number_of(scheduler) is not None:
            return
        self._announce(scheduler, plan_of(scheduler), _epoch_of, is_torchs=True)
        for held in list(attributes_of(scheduler).values()):
            for inner in parts_of(held) or [held]:
                if (number := self.number_of(inner)) is not None:
                    context.emit(SchedulerHandover(number))
        owner = defining_class(type(scheduler), "step")
        if owner is not None and not context.patcher.has_wrapped(owner, "step"):
            context.patcher.wrap(owner, "step", self._before_step, context.spans.stop)

    def add_handler(self, scheduler: Any, plan: Plan, position_of: Callable[[Any], int]) -> None:
        """Follow a scheduler that has an `optimizer`, and whose steps are told with `note_call`."""
        self._announce(scheduler, plan, position_of, is_torchs=False)

    def hand_over(self, scheduler: object) -> None:
        """Say that a handler moves this scheduler on from where it stands now."""
        if known := self._find(scheduler):
            known.first_epoch = known.position_of(scheduler)
            self._context.emit(SchedulerHandover(known.number))

    def note_waiting(self, scheduler: object) -> None:
        """Say that a handler is attached to an event, which need not come."""
        if known := self._find(scheduler):
            self._context.emit(SchedulerWaits(known.number))

    def note_call(self, scheduler: object) -> None:
        """Say that a handler is about to step."""
        known = self._find(scheduler)
        if known is None:
            return
        position = known.position_of(scheduler)
        if not self._has_training_begun():
            known.called_early_at = position
            return
        if not known.has_stepped and known.called_early_at == 0 and position == 1:
            self._context.emit(SchedulerStep(known.number, position=0))  # It has set the first update's rate.
        known.has_stepped = True
        self._context.emit(self._describe_step(known.number, scheduler, position))

    def _announce(self, scheduler: Any, plan: Plan, position_of: Callable[[Any], Any], *, is_torchs: bool) -> None:
        context = self._context
        place = here()
        row = f"[Scheduler]{class_name(scheduler)}.step"
        known = _Known(ref(scheduler), next(self._numbers), position_of(scheduler), row, place, position_of)
        self._known[id(scheduler)] = known
        forget_oldest(self._known, KEPT)
        if context.guard.is_watched_thread():
            context.sampling.examine()  # Updates that were only counted came before this scheduler.
        call = context.position.call
        event = SchedulerMade(
            known.number,
            plan.name,
            self._optimizers.add(attributes_of(scheduler)["optimizer"]).number,
            context.position.when(place),
            is_for_steps=plan.is_for_steps,
            is_in_a_call=call is not None,
            is_trainers_own=call is not None and call.called_at == place,
            length=plan.length,
            turns_back=plan.turns_back,
            needs_position=not any(is_a(scheduler, kind) for kind in _WITHOUT_POSITION),
            settings=frozenset(name for name in attributes_of(scheduler) if name[0] != "_" and name != "optimizer"),
            repeats=plan.repeats,
            is_torchs=is_torchs,
        )
        context.emit(event)

    def _has_training_begun(self) -> bool:
        return bool(self._context.position.backward_passes or self._optimizers.has_applied_gradients)

    def _before_step(self, args: Arguments, _: object) -> str | None:
        context = self._context
        known = self._find(args[0])
        if known is None:
            return None
        if not self._has_training_begun():
            return None  # The schedule is moved on to where a run resumes, or is plotted.
        if context.spans.innermost() == known.row:  # An override calls the method that it overrides.
            return None
        known.has_stepped = True
        context.emit(self._describe_step(known.number, args[0], _epoch_of(args[0])))
        context.spans.set_evaluating(False)
        return context.spans.start(known.row)

    def _describe_step(self, number: int, scheduler: Any, position: int | None) -> SchedulerStep:
        latest = self._optimizers.latest
        own = self._optimizers.add(attributes_of(scheduler)["optimizer"])
        if latest is None or not _has_replaced(latest, own):
            return SchedulerStep(number, position=position)
        is_second_phase = own.steps > 0 and own.updater.name != latest.updater.name
        return SchedulerStep(number, latest.number, position, is_second_phase)


def plan_of(scheduler: object) -> Plan:
    """Return what one of torch's schedulers was made for."""
    return Plan(
        class_name(scheduler),
        is_for_steps=is_a(scheduler, lr_scheduler.OneCycleLR) or is_a(scheduler, lr_scheduler.CyclicLR),
        length=_length_of(scheduler),
        turns_back=is_a(scheduler, lr_scheduler.CosineAnnealingLR),
    )


def _has_moved(known: _Known) -> bool:
    """Return whether a scheduler has left its first position, as by a plot or by a `step` that was compiled."""
    scheduler = known.scheduler()
    if scheduler is None:
        return known.called_early_at is not None
    return bool(known.position_of(scheduler) != known.first_epoch)


def _has_replaced(latest: Tracked, earlier: Tracked) -> bool:
    """Return whether one optimizer now updates another's parameters, at rates of its own."""
    if latest is earlier or not earlier.ids or not earlier.ids <= latest.ids:
        return False
    if earlier.steps and "LBFGS" in latest.updater.name:  # It ends what another began, and needs no schedule.
        return False
    pairs = zip(groups_of(earlier.holder()), groups_of(latest.holder()), strict=False)
    return not any(ours is theirs for ours, theirs in pairs)


def _epoch_of(scheduler: Any) -> Any:
    epoch = attributes_of(scheduler).get("last_epoch")
    return epoch if type(epoch) in (int, float) else None


def _length_of(scheduler: Any) -> int | None:
    settings = attributes_of(scheduler)
    functions = list(parts_of(settings.get("lr_lambdas")) or ())
    if functions and type(functions[0]) is partial:
        settings = functions[0].keywords
    lengths: list[Any] = [settings.get(name) for name in _LENGTHS]
    end: Any = settings.get("end_factor")
    falls = is_a(scheduler, lr_scheduler.LinearLR) and type(end) in (int, float) and end < 1  # Or it is a warm-up.
    if falls or is_a(scheduler, lr_scheduler.PolynomialLR):
        lengths = [settings.get("total_iters")]
    return next((int(length) for length in lengths if type(length) in (int, float) and 1 <= length < inf), None)
