"""Measures what a model is given, which need not be what a loader gave: at the start of a few passes, and on ranks."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from conformance.watching.bounds import forget_oldest
from conformance.watching.events import Pass
from conformance.watching.measures.samples import InputScale, StepInput
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.courier import Courier
from conformance.watching.runtime.nodes import nodes_of
from conformance.watching.runtime.places import here
from conformance.watching.runtime.static import class_name
from conformance.watching.runtime.tensors import copy_some_values, shape_of, tensors_in
from conformance.watching.runtime.values import unseen
from conformance.watching.sensors.loaders import OpenPass
from conformance.watching.sensors.models import keeps_statistics, modules_of

_LOOKS = 12
"""With gradients, and as many without."""
_MOST_INPUTS = 3
_VALUES = 1024
_FEWEST_ROWS = 8
_FEWEST_VALUES = 64
_COMPARED_STEPS = 16


class InputGauge:
    def __init__(self, context: Context, courier: Courier) -> None:
        self._context = context
        self._courier = courier
        self._looks_left = {True: _LOOKS, False: _LOOKS}
        self._first_models: dict[Pass, int] = {}
        """The id of the module that takes a pass's batches. Later ones may be given features, which follow the mode."""
        self.steps_left = _COMPARED_STEPS
        """For so many more, call `note_step` with the inputs of their first forward pass."""

    def note_step(self, inputs: Any) -> None:
        if not self.steps_left:
            return
        self.steps_left -= 1
        context = self._context
        if context.position.world_size == 1 or not context.sampling.may_copy():
            return
        copied = [copy_some_values(tensor, _VALUES) for tensor in tensors_in(inputs)]
        with unseen():
            sums = [values.real.float().sum().nan_to_num() for values in copied if values is not None]
        when = context.position.when(here())
        self._courier.send(sums, lambda arrived: context.emit(StepInput(tuple(total for (total,) in arrived), when)))

    def note_model(self, model: nn.Module, opened: OpenPass, inputs: Any) -> None:
        has_grad = torch.is_grad_enabled()
        if not self._looks_left[has_grad] or (opened.is_trained and not has_grad):
            return
        self._note_call(model, opened)
        if self._first_models[opened.loader] != id(model):
            return
        self._looks_left[has_grad] -= 1
        for position, tensor in enumerate(tensors_in(inputs)[:_MOST_INPUTS]):
            self._measure(model, opened, position, tensor)

    def note_fixed_module(self, module: nn.Module, opened: OpenPass) -> None:
        """Say that a module that does not learn is about to run. One with batch statistics makes features."""
        if any(self._looks_left.values()) and any(keeps_statistics(inner) for _, inner in modules_of(module)):
            self._note_call(module, opened)

    def _note_call(self, module: nn.Module, opened: OpenPass) -> None:
        self._first_models.setdefault(opened.loader, id(module))
        forget_oldest(self._first_models)

    def _measure(self, model: nn.Module, opened: OpenPass, position: int, tensor: torch.Tensor) -> None:
        has_grad = torch.is_grad_enabled()
        shape = shape_of(tensor)
        if not shape or shape[0] < _FEWEST_ROWS or shape.numel() < _FEWEST_VALUES or nodes_of([tensor]):
            return
        values = copy_some_values(tensor, _VALUES) if self._context.sampling.may_copy() else None
        with unseen():
            if values is None or not values.is_floating_point():
                return
            figures = torch.stack(torch.std_mean(values.float()))
        key = id(model), position, tuple(shape[1:])
        when = self._context.position.when(here())
        blank = InputScale(key, class_name(model), opened.loader, has_grad, 0, 0, when)

        def deliver(arrived: list[list[float]]) -> None:
            spread, mean = arrived[0]
            self._context.emit(replace(blank, mean=mean, spread=spread))

        self._courier.send([figures], deliver)
