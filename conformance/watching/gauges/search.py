"""Finds a run that trains without gradients, by trying out changes to the weights, as zeroth-order methods do."""

from math import dist, hypot

import torch
from torch import nn

from conformance.watching.bounds import forget_oldest
from conformance.watching.gauges.loads import LoadGauge
from conformance.watching.gauges.states import PROBES, parameters_of, some_floats
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.courier import Courier

_CALLS_PER_GAP = 8
"""The gap between two looks grows by one call with so many calls."""
_FEWEST_CHANGES = 3
"""Fewer may be an initialization, or a pruning before an evaluation."""
_SMALL = 0.7
"""As a share of the weights' size. A larger change has made them anew."""


class SearchGauge:
    def __init__(self, context: Context, courier: Courier, loads: LoadGauge) -> None:
        self._context = context
        self._courier = courier
        self._loads = loads
        self._calls = 0
        self._next_look = 0
        self._changes = 0
        self._latest: dict[tuple[int, int], list[float]] = {}
        """By the model's id, and the number of states that had been loaded by then."""

    @property
    def has_searched(self) -> bool:
        return self._changes >= _FEWEST_CHANGES

    def before_call(self, model: nn.Module) -> None:
        """Say that an optimizer's model is about to run without gradients, before any backward pass."""
        self._calls += 1
        if self._calls < self._next_look or self.has_searched or not self._context.sampling.may_copy():
            return
        self._next_look = self._calls + self._calls // _CALLS_PER_GAP
        parameters = list(parameters_of(model).values())
        probes = parameters[:: -(len(parameters) // PROBES + 1)]
        copies: list[torch.Tensor] = [values for values in map(some_floats, probes) if values is not None]
        key = id(model), self._loads.loads

        def deliver(parts: list[list[float]]) -> None:
            values = [value for part in parts for value in part]
            before = self._latest.get(key, values)
            self._changes += len(before) == len(values) and 0 < dist(before, values) < _SMALL * hypot(*before)
            self._latest[key] = values
            forget_oldest(self._latest)

        self._courier.send(copies, deliver)
