"""Reads what optimizers, plateau schedulers and modules were told, and where."""

import linecache
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any
from weakref import ref

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from conformance.watching.bounds import forget_oldest
from conformance.watching.gauges.rates import plain_number, rate_of
from conformance.watching.gauges.sources import turns_gradients_off
from conformance.watching.gauges.syntax import reads_key
from conformance.watching.measures.scores import PlateauStep
from conformance.watching.measures.settings import FreezeMissed, PlainTensors, UnreadSetting
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.guard import Arguments
from conformance.watching.runtime.places import here, programs_frames
from conformance.watching.runtime.reading import peek
from conformance.watching.runtime.static import attributes_of, body_of, class_name, is_a, module_of, parts_of
from conformance.watching.runtime.tensors import gradient_stamp, learns
from conformance.watching.runtime.torch_private import IS_BETTER
from conformance.watching.sensors.models import Named, modules_of, own_parameters
from conformance.watching.sensors.updaters import Tracked, groups_of, innermost
from spec.profiling.places import is_users

_SETTINGS = {
    **dict.fromkeys(("lr", "learningrate", "learnrate"), "lr"),
    **dict.fromkeys(("weightdecay", "weightdecayrate", "weightsdecay", "weightdeacy", "wd", "l2"), "weight_decay"),
    "momentum": "momentum",
}
"""By a name in small letters and without separators, the key that torch's optimizers read in its place."""
_FREEZING = ("requires_grad", "require_grad", "required_grad", "requires_grads", "requires_grad_", "requiers_grad")
_MOST_GROUPS = 16
_MOST_MODELS = 4
_MOST_PLATEAU_STEPS = 512
_PILED_UP = 8
"""Updates after which a gradient that nothing clears is told from one of a window."""
_STEP = re.compile(r"\.step\(((?:[^()]|\([^()]*\))+)\)")


class SettingGauge:
    def __init__(self, context: Context) -> None:
        self.after_look: Callable[[Tracked], None] = lambda _: None
        """Is called at each update at which an optimizer is looked at."""
        self._context = context
        self._models: set[int] = set()
        self._to_search: list[ref[nn.Module]] = []
        self._optimized: dict[int, frozenset[int]] = {}
        """By the updater's number, the ids of its tensors."""
        self._plateau_steps = 0
        self._own_keys: dict[str, bool] = {}

    def attach(self) -> None:
        # It is given the figure as a float, which `step` has already waited for.
        name = next(name for name in IS_BETTER if name in body_of(ReduceLROnPlateau))
        self._context.patcher.wrap(ReduceLROnPlateau, name, self._before_comparing)

    def look_at_optimizer(self, tracked: Tracked) -> None:
        self.after_look(tracked)
        if self._to_search:
            self._look_for_plain_tensors(tracked)
        optimizer = innermost(tracked.holder()) if tracked.is_optimizer else None
        if not module_of(type(optimizer)).startswith("torch.optim."):
            return  # Another library's may read any key.
        groups = [group for group in groups_of(optimizer)[:_MOST_GROUPS] if is_a(group, dict)]
        own = attributes_of(optimizer)
        tables: list[tuple[str, Any, list[dict[str, Any]]]] = [
            ("the attribute `{}`", own, groups),
            ('`defaults["{}"]`', own.get("defaults"), groups),
        ]
        tables += [("the key `{}` of a group", group, [group]) for group in groups]
        for number, (form, table, readers) in enumerate(tables):
            if not is_a(table, dict):
                continue
            for key, value in list(dict.items(table)):
                meant = _meant_by(key) if type(key) is str else None
                given = None if meant is None else plain_number(value)
                if meant is None or given is None or (number > 1 and key == meant):
                    continue
                if meant != "lr" and self._is_read_by_the_program(key):
                    continue  # It applies a decay by hand. A rate that it reads is only shown.
                if in_use := tuple(rate for group in readers if (rate := rate_of(group, meant)) is not None):
                    when = self._context.position.when(tracked.updater.made_at)
                    where = form.format(key)
                    self._context.emit(UnreadSetting(tracked.updater, number, where, meant, given, in_use, when))

    def _look_for_plain_tensors(self, tracked: Tracked) -> None:
        self._optimized[tracked.number] = tracked.ids
        forget_oldest(self._optimized)
        if tracked.updates < _PILED_UP or not tracked.is_optimizer:
            return
        models = [model for held in self._to_search if (model := held()) is not None]
        self._to_search = []
        owned = frozenset().union(*self._optimized.values())
        self._optimized = {}
        passes = self._context.position.backward_passes
        names = [name for model in models for name, tensor in _piling_up_in(model, passes) if id(tensor) not in owned]
        if names:
            self._context.emit(PlainTensors(tuple(names), self._context.position.when(tracked.updater.made_at)))

    def _is_read_by_the_program(self, key: str) -> bool:
        """Return whether the code that is making the update takes this key from a table."""
        if key in ("weight_decay", "momentum"):
            return False  # It may well read these from its own settings, or from the groups.
        if key not in self._own_keys:
            codes = [frame.f_code for frame in programs_frames() if is_users(frame.f_code.co_filename)]
            self._own_keys[key] = any(reads_key(code, key) for code in codes)
            forget_oldest(self._own_keys)
        return self._own_keys[key]

    def look_at_model(self, model: nn.Module, parameters: list[Named]) -> None:
        """Find a flag for freezing that was set where torch does not read it."""
        if id(type(model)) in self._models or len(self._models) >= _MOST_MODELS or not parameters:
            return
        self._models.add(id(type(model)))
        self._to_search.append(ref(model))
        suspects = [named for named in parameters if _may_have_a_flag(named.parameter)]
        flagged = [(named.name, flag) for named in suspects if (flag := _flag_of(named.parameter, [named.parameter]))]
        for path, module in modules_of(model):
            if not attributes_of(module).keys().isdisjoint(_FREEZING):
                inside = [tensor for _, inner in modules_of(module) for _, tensor in own_parameters(inner)]
                if (flag := _flag_of(module, inside)) and not turns_gradients_off(module):
                    flagged.append((f"{class_name(model)}.{path}".removesuffix("."), flag))
        if flagged:
            names = tuple(name for name, _ in flagged)
            self._context.emit(FreezeMissed(names, flagged[0][1], self._context.position.when(here())))

    def _before_comparing(self, args: Arguments, _: object) -> None:
        if self._plateau_steps >= _MOST_PLATEAU_STEPS:
            return
        self._plateau_steps += 1
        scheduler, value = args[:2]
        settings = attributes_of(scheduler)
        mode = settings.get("mode")
        patience = plain_number(settings.get("patience"))
        rate = rate_of(next(iter(groups_of(settings.get("optimizer"))), None))
        if type(value) is float and type(mode) is str and patience is not None and rate is not None:
            position = self._context.position
            logged = self._monitored_by(scheduler)
            figure = logged or _argument_of_step()
            event = PlateauStep(
                id(scheduler),
                figure,
                value,
                mode == "max",
                patience,
                rate,
                position.updates,
                position.now(),
                bool(logged),
            )
            self._context.emit(event)

    def _monitored_by(self, scheduler: object) -> str:
        """Return the name of the logged figure with which a trainer steps this scheduler."""
        trainer = attributes_of(self._context.position.call).get("trainer")
        configs: Any = peek(trainer, "lr_scheduler_configs")
        names = [
            peek(config, "monitor") for config in parts_of(configs) or () if peek(config, "scheduler") is scheduler
        ]
        return next((name for name in names if type(name) is str), "")


@lru_cache(maxsize=256)
def _meant_by(key: str) -> str | None:
    """Return the key that torch's optimizers read, if this one is like it."""
    return _SETTINGS.get(re.sub("[_ -]", "", key.lower()))


def _piling_up_in(model: nn.Module, backward_passes: int) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the plain tensors whose gradient each backward pass has added to, and nothing else has changed."""
    for path, module in modules_of(model):
        for name, value in attributes_of(module).items():
            stamp = gradient_stamp(value) if type(value) is torch.Tensor else None
            if stamp is not None and stamp.version == backward_passes - 1:
                yield ".".join(filter(None, (class_name(model), path, name))), value


def _may_have_a_flag(parameter: object) -> bool:
    """Ask a plain parameter by name. A look at its `__dict__` would make one, which slows each of its updates."""
    if type(parameter) is not nn.Parameter:
        return True
    return any(getattr(parameter, name, None) is False for name in _FREEZING if name != "requires_grad")


def _flag_of(holder: object, parameters: list[Any]) -> str:
    """Return the name of an attribute that says to freeze these parameters, if they all learn nevertheless."""
    own = attributes_of(holder)
    flag = next((name for name in _FREEZING if own.get(name) is False), "") if own else ""
    return flag if flag and parameters and all(map(learns, parameters)) else ""


def _argument_of_step() -> str:
    frame = next((frame for frame in programs_frames() if is_users(frame.f_code.co_filename)), None)
    call = None if frame is None else _STEP.search(linecache.getline(frame.f_code.co_filename, frame.f_lineno))
    return "" if call is None else call[1]
