"""Ignite's schedulers of the learning rate. They are handlers, and each call of one is a step."""

from itertools import pairwise
from math import isfinite
from types import ModuleType
from typing import Any

from torch.optim import Optimizer

from conformance.watching.gauges.rates import plain_number
from conformance.watching.integration import Integration
from conformance.watching.runtime.guard import Arguments, Keywords
from conformance.watching.runtime.patching import argument
from conformance.watching.runtime.places import programs_frames
from conformance.watching.runtime.static import attributes_of, class_name, defining_class, is_a, module_of, parts_of
from conformance.watching.sensors.schedulers import Plan, plan_of

_MODULE = "ignite.handlers.param_scheduler"
_BASES = ("ParamScheduler", "CyclicalScheduler", "PiecewiseLinear", "LRScheduler", "ConcatScheduler")
"""Each of these has settings of its own, which are there once its `__init__` has run."""


class IgniteSchedulers(Integration):
    modules = (_MODULE,)

    def attach(self, module: ModuleType) -> None:
        self._ignite = module
        self._is_in_a_sequence = False
        patcher = self.context.patcher
        for name in _BASES:
            self._wrap_constructor(getattr(module, name))
        patcher.wrap(module.ParamScheduler, "__call__", self._before_call)
        patcher.wrap(module.ConcatScheduler, "__call__", self._before_sequence, self._after_sequence)
        patcher.wrap(module.Engine, "add_event_handler", self._before_attaching)

    def _wrap_constructor(self, base: type) -> None:
        def after(args: Arguments, _: object, error: BaseException | None) -> None:
            if error is None and self._base_of(args[0]) is base and not _is_simulating():
                self._add(args[0])

        self.context.patcher.wrap(base, "__init__", lambda args, _: args, after, on_any_thread=True)

    def _base_of(self, scheduler: object) -> type | None:
        bases = (getattr(self._ignite, name) for name in reversed(_BASES))
        return next((base for base in bases if is_a(scheduler, base)), None)

    def _can_follow(self, scheduler: object) -> bool:
        """Return whether a scheduler is to set an optimizer's rate, in calls that can be seen."""
        settings = attributes_of(scheduler)
        name = settings.get("param_name")
        if type(name) is not str or name != "lr" or not is_a(settings.get("optimizer"), Optimizer):
            return False
        if is_a(scheduler, self._ignite.ReduceLROnPlateauScheduler):
            return False  # It steps one of torch's, which stands for it.
        caller = defining_class(type(scheduler), "__call__")
        return caller is not None and module_of(caller) == _MODULE

    def _add(self, scheduler: object) -> None:
        sensor = self.sensors.schedulers
        if self._can_follow(scheduler):
            sensor.add_handler(scheduler, self._plan_of(scheduler), self._position_of)
        for held in self._held_by(scheduler):
            sensor.hand_over(held)

    def _held_by(self, scheduler: object) -> list[object]:
        """Return the schedulers that this one moves on, however deep they are."""
        settings = attributes_of(scheduler)
        if is_a(scheduler, self._ignite.LRScheduler):
            return [_torchs_in(scheduler), settings.get("lr_scheduler")]
        if not (is_a(scheduler, self._ignite.ConcatScheduler) or is_a(scheduler, self._ignite.ParamGroupScheduler)):
            return []
        members = parts_of(settings.get("schedulers")) or ()
        return [held for member in members for held in (member, *self._held_by(member))]

    def _plan_of(self, scheduler: object) -> Plan:
        ignite = self._ignite
        settings = attributes_of(scheduler)
        kind = type(scheduler)
        name = class_name(scheduler)
        if kind is ignite.LRScheduler:
            return plan_of(_torchs_in(scheduler))
        if kind is ignite.PiecewiseLinear:
            return Plan(name, length=_end_of_decay(settings))
        is_cyclic = kind is ignite.CosineAnnealingScheduler or kind is ignite.LinearCyclicalScheduler
        if is_cyclic and plain_number(settings.get("cycle_mult")) == 1:
            return Plan(name, length=_count(settings.get("total_cycle_size")) or None, repeats=True)
        if kind is ignite.ConcatScheduler and (members := list(parts_of(settings.get("schedulers")) or ())):
            last = self._plan_of(members[-1])
            length = None if last.length is None else sum(_durations_of(settings)) + last.length
            return Plan(name, length=length, turns_back=last.turns_back, repeats=last.repeats)
        return Plan(name)

    def _position_of(self, scheduler: object) -> int:
        """Return how many calls a scheduler has had, by its own count."""
        settings = attributes_of(scheduler)
        if is_a(scheduler, self._ignite.ConcatScheduler):
            # It counts down what is left of each member's turn. The last one's begins at -1.
            turns = [*_durations_of(settings), -1]
            return sum(turns[: _count(settings.get("_scheduler_index")) + 1]) - _count(
                settings.get("_current_duration")
            )
        if is_a(scheduler, self._ignite.LRScheduler):
            return _count(attributes_of(_torchs_in(scheduler)).get("last_epoch"))
        in_earlier_cycles = _count(settings.get("cycle")) * _count(settings.get("total_cycle_size"))
        return in_earlier_cycles + _count(settings.get("event_index"))

    def _before_call(self, args: Arguments, _: object) -> None:
        if not self._is_in_a_sequence:
            self.sensors.schedulers.note_call(args[0])

    def _before_sequence(self, args: Arguments, _: object) -> bool | None:
        """Count a `ConcatScheduler`'s call. Its members' are left out, since each runs for only a part of the time."""
        if self._is_in_a_sequence:
            return None
        self.sensors.schedulers.note_call(args[0])
        self._is_in_a_sequence = True
        return True

    def _after_sequence(self, *_: object) -> None:
        self._is_in_a_sequence = False

    def _before_attaching(self, args: Arguments, kwargs: Keywords) -> None:
        handler = argument(args, kwargs, 2, "handler")
        for scheduler in (handler, *self._held_by(handler)):
            self.sensors.schedulers.note_waiting(scheduler)


def _is_simulating() -> bool:
    """Return whether Ignite is working out a schedule's values, for which it makes schedulers of its own."""
    return any(frame.f_code.co_name == "simulate_values" for frame in programs_frames())


def _torchs_in(wrapper: object) -> object:
    """Return the torch scheduler of an `LRScheduler`. Ignite puts one with warm restarts in a second wrapper."""
    held = attributes_of(wrapper).get("lr_scheduler")
    return attributes_of(held).get("_lr_scheduler", held) if module_of(type(held)) == _MODULE else held


def _end_of_decay(settings: dict[str, Any]) -> int | None:
    """Return the milestone at which a `PiecewiseLinear` has its last change, if that is a fall and so no warm-up."""
    values = map(plain_number, parts_of(settings.get("values")) or ())
    points = zip(parts_of(settings.get("milestones")) or (), values, strict=False)
    end = None
    for (_, earlier), (milestone, later) in pairwise(points):
        if earlier is None or later is None or later > earlier:
            end = None
        elif later < earlier:
            end = _count(milestone) or None
    return end


def _durations_of(settings: dict[str, Any]) -> list[int]:
    return [_count(duration) for duration in parts_of(settings.get("durations")) or ()]


def _count(value: Any) -> int:
    """Return a setting as a whole number, or 0 if it is no finite number."""
    number = plain_number(value)
    return int(number) if number is not None and isfinite(number) else 0
