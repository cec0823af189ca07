"""Observes torch's learning rate schedulers: which are made, and which of them step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from math import inf
from typing import Any
from weakref import ref

from torch.optim import lr_scheduler

from conformance.watching.bounds import KEPT, forget_oldest
from conformance.watching.events import SchedulerHandover, SchedulerMade, SchedulerStep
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


@dataclass
class _Known:
    scheduler: Callable[[], Any]
    number: int
    first_epoch: object
    row: str
    place: str
    has_stepped: bool = False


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
            scheduler = known.scheduler()
            # A `step` that was compiled is not seen, but it leaves its count.
            if scheduler is not None and not known.has_stepped and _epoch_of(scheduler) != known.first_epoch:
                self._context.emit(SchedulerStep(known.number))

    def idle(self) -> dict[int, str]:
        """Return, by their numbers, where those were made that have not stepped."""
        return {known.number: known.place for known in self._known.values() if not known.has_stepped}

    def number_of(self, scheduler: object) -> int | None:
        known = self._known.get(id(scheduler))
        return known.number if known is not None and known.scheduler() is scheduler else None

    def _made(self, args: Arguments, _: object, error: BaseException | None) -> None:
        if error is None:
            self.add(args[0])

    def add(self, scheduler: Any) -> None:
        context = self._context
        optimizer = attributes_of(scheduler).get("optimizer")
        if optimizer is None or self.number_of(scheduler) is not None:
            return
        kind = type(scheduler)
        place = here()
        row = f"[Scheduler]{class_name(scheduler)}.step"
        known = _Known(ref(scheduler), next(self._numbers), _epoch_of(scheduler), row, place)
        self._known[id(scheduler)] = known
        forget_oldest(self._known, KEPT)
        if context.guard.is_watched_thread():
            context.sampling.examine()  # Updates that were only counted came before this scheduler.
        call = context.position.call
        event = SchedulerMade(
            known.number,
            class_name(scheduler),
            self._optimizers.add(optimizer).number,
            context.position.when(place),
            is_for_steps=is_a(scheduler, lr_scheduler.OneCycleLR) or is_a(scheduler, lr_scheduler.CyclicLR),
            is_in_a_call=call is not None,
            is_trainers_own=call is not None and call.called_at == place,
            length=_length_of(scheduler),
            turns_back=is_a(scheduler, lr_scheduler.CosineAnnealingLR),
            needs_position=not any(is_a(scheduler, kind) for kind in _WITHOUT_POSITION),
            settings=frozenset(name for name in attributes_of(scheduler) if name[0] != "_" and name != "optimizer"),
        )
        context.emit(event)
        for held in list(attributes_of(scheduler).values()):
            for inner in parts_of(held) or [held]:
                if (number := self.number_of(inner)) is not None:
                    context.emit(SchedulerHandover(number))
        owner = defining_class(kind, "step")
        if owner is not None and not context.patcher.has_wrapped(owner, "step"):
            context.patcher.wrap(owner, "step", self._before_step, context.spans.stop)

    def _before_step(self, args: Arguments, _: object) -> str | None:
        context = self._context
        known = self._known.get(id(args[0]))
        if known is None or known.scheduler() is not args[0]:
            return None
        if not (context.position.backward_passes or self._optimizers.has_applied_gradients):
            return None  # The schedule is moved on to where a run resumes, or is plotted.
        if context.spans.innermost() == known.row:  # An override calls the method that it overrides.
            return None
        known.has_stepped = True
        context.emit(self._describe_step(known.number, args[0]))
        context.spans.set_evaluating(False)
        return context.spans.start(known.row)

    def _describe_step(self, number: int, scheduler: Any) -> SchedulerStep:
        latest = self._optimizers.latest
        own = self._optimizers.add(attributes_of(scheduler)["optimizer"])
        if latest is None or not _has_replaced(latest, own):
            return SchedulerStep(number, position=_epoch_of(scheduler))
        is_second_phase = own.steps > 0 and own.updater.name != latest.updater.name
        return SchedulerStep(number, latest.number, _epoch_of(scheduler), is_second_phase)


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
