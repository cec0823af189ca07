"""Keras on torch. Its optimizers are its own, and its layers take their mode from an argument named `training`."""

import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from weakref import ref

import torch

from conformance.watching.events import Mode
from conformance.watching.integration import Integration
from conformance.watching.runtime.guard import Arguments, Keywords
from conformance.watching.runtime.patching import argument
from conformance.watching.runtime.places import here
from conformance.watching.runtime.reading import peek
from conformance.watching.runtime.static import attributes_of, class_name, is_a
from conformance.watching.runtime.tensors import device_of, first_tensor
from conformance.watching.sensors.models import Slot
from conformance.watching.sensors.updaters import HeldParameter, Step

_LAYERS_WITH_A_MODE = ("Dropout", "AlphaDropout", "GaussianDropout", "GaussianNoise", "BatchNormalization")


@dataclass
class _ForwardPass:
    """An outermost call of a layer that is running."""

    model: Any
    inputs: Any
    is_told_to_train: bool
    layers_in_training: int = 0
    layers_in_eval: int = 0


class Keras(Integration):
    modules = ("keras",)
    packages = ("keras",)

    def attach(self, module: ModuleType) -> None:
        self._layer_class: type = module.layers.Layer
        self._running: _ForwardPass | None = None
        if not issubclass(self._layer_class, torch.nn.Module):
            return  # It runs on another backend.
        patcher = self.context.patcher
        patcher.wrap(self._layer_class, "__call__", self._before_call, self._after_call)
        for name in _LAYERS_WITH_A_MODE:
            patcher.wrap(getattr(module.layers, name), "call", self._note_mode)
        optimizer_class = sys.modules["keras.src.optimizers.base_optimizer"].BaseOptimizer
        patcher.wrap(optimizer_class, "build", lambda args, _: args, self._optimizer_built)
        patcher.wrap(optimizer_class, "apply", self._before_step, self._after_step)

    def tells_mode_of(self, model: torch.nn.Module) -> bool:
        return is_a(model, self._layer_class)

    def _before_call(self, args: Arguments, kwargs: Keywords) -> _ForwardPass | None:
        if self._running is not None or self.context.spans.is_busy:
            return None
        tensor = first_tensor(args[1:])
        if tensor is not None and device_of(tensor).type == "meta":  # Keras is working out shapes.
            return None
        self._running = _ForwardPass(args[0], args[1:], kwargs.get("training") is True)
        return self._running

    def _note_mode(self, args: Arguments, kwargs: Keywords) -> None:
        layer = args[0]
        has_no_effect = peek(layer, "rate") == 0 or peek(layer, "_trainable") is False
        if self._running is None or has_no_effect:
            return
        if argument(args, kwargs, 2, "training") is True:
            self._running.layers_in_training += 1
        else:
            self._running.layers_in_eval += 1

    def _after_call(self, running: _ForwardPass, result: object, error: BaseException | None) -> None:
        self._running = None
        if error is not None or first_tensor(result) is None:  # A symbolic call, which builds a model, gives none.
            return
        mode = Mode(
            in_training=class_name(running.model) if running.is_told_to_train else "",
            has_layer_in_training=running.layers_in_training > 0,
            matters=running.layers_in_training + running.layers_in_eval > 0,
        )
        is_in_eval = running.layers_in_eval > 0 and not (running.layers_in_training or running.is_told_to_train)
        self.sensors.modules.announce(running.model, mode, running.inputs, is_in_eval=is_in_eval)

    def _optimizer_built(self, args: Arguments, _: object, error: BaseException | None) -> None:
        if error is None and (tracked := self.sensors.updaters.get(args[0])) is not None:
            self.sensors.updaters.mark_changed(tracked)

    def _before_step(self, args: Arguments, _: object) -> Step | None:
        optimizers = self.sensors.optimizers
        if optimizers.is_stepping:
            return None
        self.context.position.name_trainer("keras", sys.modules["keras"].__version__)
        updaters = self.sensors.updaters
        return optimizers.begin_step(updaters.get(args[0]) or updaters.add_optimizer(args[0], here(), _parameters_of))

    def _after_step(self, _: Step, result: object, error: BaseException | None) -> None:
        if error is None:
            self.sensors.updaters.settle()  # The first step has built the optimizer.
            self.sensors.optimizers.end_step()
        else:
            self.sensors.optimizers.abandon_step()


def _parameters_of(optimizer: Any) -> list[HeldParameter]:
    count = len(attributes_of(optimizer).get("_trainable_variables", ()))
    slots = [Slot(ref(optimizer), _parameter_at, index) for index in range(count)]
    return [HeldParameter(tensor, slot) for slot in slots if (tensor := slot.tensor()) is not None]


def _parameter_at(optimizer: Any, index: int) -> torch.Tensor | None:
    variables = attributes_of(optimizer)["_trainable_variables"]
    value = attributes_of(variables[index]).get("_value") if index < len(variables) else None
    return value if is_a(value, torch.Tensor) else None
