"""Measures whether results still differ between the samples of a batch, in a forward pass whose layers are followed.

A module may be constant by design, as a table of positions is. So only two kinds are judged: an activation whose input
varies, and a model inside which a layer with weights has given varied results.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from conformance.watching.events import When
from conformance.watching.measures.layers import Varieties, Variety
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.courier import Courier
from conformance.watching.runtime.places import here
from conformance.watching.runtime.static import class_name, is_a, is_one_of
from conformance.watching.runtime.tensors import first_tensor, readable, tensors_in
from conformance.watching.runtime.values import unseen
from conformance.watching.sensors.models import is_training, modules_of, own_parameters

_ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.Sigmoid, nn.Tanh, nn.Hardtanh, nn.Hardsigmoid, nn.GELU, nn.SiLU, nn.ELU)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_FEWEST_ROWS = 8
_MOST_ROWS = 32
_FEWEST_UNITS = 8
"""A narrower activation may be a gate or a hinge, which is meant to shut."""
_MOST_ACTIVATIONS = 24
_MOST_MODELS = 4
_MOST_INNER = 2
_MOST_RESULTS = 4
_VARIED = 1e-2
_CONSTANT = 1e-4
"""Like the one above, a share of the values' size."""


class _Measured(NamedTuple):
    """One call. The figures are those of `_spread_of`."""

    module: int
    name: str
    is_model: bool
    when: When
    causes: list[torch.Tensor]
    results: list[torch.Tensor]


@dataclass
class _ModelCall:
    model: nn.Module
    inner: list[torch.Tensor] = field(default_factory=list)
    paths: dict[int, str] | None = None


class VarietyGauge:
    def __init__(self, context: Context, courier: Courier) -> None:
        self.is_looking = False
        self._context = context
        self._courier = courier
        self._measured: list[_Measured] = []
        self._activations_left = 0
        self._models_left = 0
        self._call: _ModelCall | None = None
        """While a model in training mode is running."""
        self._input: torch.Tensor | None = None

    def begin(self) -> None:
        if not self.is_looking:
            self.is_looking = True
            self._activations_left = _MOST_ACTIVATIONS
            self._models_left = _MOST_MODELS

    def before(self, module: nn.Module, inputs: Any, *, is_outermost: bool) -> None:
        if is_outermost and is_training(module) and self._context.sampling.may_copy():
            self._call = _ModelCall(module)
        if self._call is not None and self._activations_left and is_one_of(type(module), *_ACTIVATIONS):
            self._activations_left -= 1
            self._input = _spread_of(first_tensor(inputs), _FEWEST_UNITS)  # Now, since it may work in place.

    def after(self, module: nn.Module, result: Any, *, is_outermost: bool) -> None:
        call = self._call
        cause = self._input
        self._input = None
        if is_outermost:
            self._call = None
        if call is None or result is None:
            return
        if cause is not None:
            self._keep(call, module, [cause], result)
        elif is_outermost and call.inner:
            self._models_left -= 1
            self._keep(call, module, call.inner, result)
        elif not is_outermost and self._models_left and len(call.inner) < _MOST_INNER and own_parameters(module):
            spread = _spread_of(first_tensor(result))
            call.inner += [] if spread is None else [spread]

    def _keep(self, call: _ModelCall, module: nn.Module, causes: list[torch.Tensor], result: Any) -> None:
        tensors = tensors_in(result)
        results = [spread for spread in map(_spread_of, tensors[:_MOST_RESULTS]) if spread is not None]
        if not results or len(results) < len(tensors):
            return  # With a loss or anything else that cannot be measured, it may hand out a constant on the side.
        if call.paths is None:
            call.paths = {id(inner): path for path, inner in modules_of(call.model)}
        name = f"{class_name(call.model)}.{call.paths.get(id(module), class_name(module))}".removesuffix(".")
        is_model = not is_one_of(type(module), *_ACTIVATIONS)
        when = self._context.position.when(here())
        self._measured.append(_Measured(id(module), name, is_model, when, causes, results))

    def end(self) -> None:
        measured = self._measured
        self._measured = []
        self.is_looking = False

        def deliver(values: list[list[float]]) -> None:
            figures = iter(values)
            calls = []
            for call in measured:
                causes = [next(figures) for _ in call.causes]
                results = [next(figures) for _ in call.results]
                if any(spread > _VARIED * size for spread, size in causes):
                    is_constant = all(spread <= _CONSTANT * size for spread, size in results)
                    calls.append(Variety(call.module, call.name, is_constant, call.is_model, call.when))
            self._context.emit(Varieties(tuple(calls)))

        if measured and self._context.sampling.may_copy():
            self._courier.send([figure for call in measured for figure in (*call.causes, *call.results)], deliver)


def _spread_of(tensor: torch.Tensor | None, fewest_units: int = 1) -> torch.Tensor | None:
    """Return how far a tensor's rows lie apart at most, and the size of its largest value."""
    if tensor is None or not is_a(tensor, torch.Tensor):
        return None
    with unseen():
        values = readable(tensor)
        if values is None or values.dtype not in _FLOATS or not values.dim() or len(values) < _FEWEST_ROWS:
            return None
        if values.numel() < fewest_units * len(values):
            return None
        rows = values.detach()[:_MOST_ROWS]
        lowest = rows.amin(0)
        highest = rows.amax(0)
        return torch.stack([(highest - lowest).amax(), torch.maximum(highest.amax(), -lowest.amin())]).float()
