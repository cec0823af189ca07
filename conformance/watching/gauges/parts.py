"""Follows frozen parts that the program has put in eval mode."""

from collections.abc import Callable
from typing import NamedTuple
from weakref import ref

import torch
from torch import nn

from conformance.watching.bounds import forget_oldest
from conformance.watching.measures.settings import ModeUndone, TrainNeverCalled
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.places import defined_at, users_call
from conformance.watching.runtime.static import class_attribute, class_name, code_of
from conformance.watching.runtime.tensors import learns
from conformance.watching.sensors.models import all_parameters, is_training, keeps_statistics, modules_of
from conformance.watching.sensors.modes import read_modes

_MOST_LOOKS = 16
_MOST_SWITCHES = 256
_FREEZING = frozenset({"eval", "requires_grad", "requires_grad_"})


class _Part(NamedTuple):
    module: Callable[[], nn.Module | None]
    place: str
    """The line that called its `eval()`."""
    is_for_training: bool
    """False until a pass with gradients shows that the call was not for an evaluation."""


class PartGauge:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._parts: dict[int, _Part] = {}
        self._looks_left = _MOST_LOOKS
        self._switches = 0
        self._was_asked_to_train = False
        self._overrides_left = _MOST_LOOKS
        self.suspects: dict[int, tuple[_Part, str]] = {}
        """By the id of each of its modules: a part whose mode was undone, and its name. It may never be called."""

    def note_switch(self, module: nn.Module, *, training: bool) -> None:
        """Say that `train()` or `eval()` is called on this module itself, and not on one around it."""
        self._switches += 1
        self._was_asked_to_train |= training
        if training or self._switches > _MOST_SWITCHES:
            self._parts.pop(id(module), None)
        elif id(module) not in self._parts and (place := users_call(passed_on_by=("train", "eval"))):
            self._parts[id(module)] = _Part(ref(module), place, not self._context.position.updates)
            forget_oldest(self._parts)

    def note_model(self, model: nn.Module) -> bool:
        """Say that a model that learns is about to run. Return whether `note_call` is to be told of its layers."""
        self.suspects.clear()
        if self._overrides_left and not self._was_asked_to_train and self._context.position.updates:
            self._overrides_left -= 1
            self._look_for_override(model)
        if not self._parts or not self._looks_left:
            return False
        if not torch.is_grad_enabled():
            self._parts = {key: part for key, part in self._parts.items() if part.is_for_training}
            return False
        self._looks_left -= 1
        for path, module in modules_of(model):
            part = self._parts.get(id(module))
            if not path or part is None or part.module() is not module:
                continue
            self._parts[id(module)] = part._replace(is_for_training=True)
            if is_training(model) and _is_frozen(module) and read_modes(module).has_layer_in_training:
                suspect = part, f"{class_name(model)}.{path}"
                self.suspects |= dict.fromkeys((id(layer) for _, layer in modules_of(module)), suspect)
        return bool(self.suspects)

    def _look_for_override(self, model: nn.Module) -> None:
        """Find a `train` of the user's that would freeze a part, and has not been called.

        Lightning, from 2.2 on, trains a model in the mode that it has, and never calls its `train`.
        """
        method = class_attribute(type(model), "train")
        code = code_of(method)
        if code is None or _FREEZING.isdisjoint(code.co_names) or not (place := defined_at(method)):
            return
        if all(is_training(module) for _, module in modules_of(model)) and all(map(learns, all_parameters(model))):
            self._overrides_left = 0
            self._context.emit(TrainNeverCalled(class_name(model), self._context.position.when(place)))

    def note_call(self, module: nn.Module) -> None:
        part, name = self.suspects.get(id(module), (None, ""))
        if part is not None and is_training(module) and self._parts.pop(id(part.module()), None) is not None:
            self._context.emit(ModeUndone(name, self._context.position.when(part.place)))


def _is_frozen(part: nn.Module) -> bool:
    """Return whether a part is meant to stay as it is.

    A single normalization is put in eval mode to freeze its statistics, even if its weights learn.
    """
    if keeps_statistics(part):
        return True
    parameters = all_parameters(part)
    return bool(parameters) and not any(map(learns, parameters))
