"""Finds a run that trains without gradients, by trying out changes to the weights, as zeroth-order methods do."""

import torch
from torch import nn

from conformance.watching.gauges.loads import LoadGauge
from conformance.watching.gauges.states import PROBES, parameters_of, some_floats
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.courier import Courier
from conformance.watching.runtime.tensors import differ

_FIRST_CALLS = 8
"""All of these are looked at, and later ones at growing gaps."""
_FEWEST_CHANGES = 3
"""Fewer may be an initialization, or a pruning before an evaluation."""


class SearchGauge:
    def __init__(self, context: Context, courier: Courier, loads: LoadGauge) -> None:
        self._context = context
        self._courier = courier
        self._loads = loads
        self._calls = 0
        self._changes = 0
        self._latest: dict[tuple[int, int], list[float]] = {}
        """By the model's id, and the number of states that had been loaded by then."""

    @property
    def has_searched(self) -> bool:
        return self._changes >= _FEWEST_CHANGES

    def before_call(self, model: nn.Module) -> None:
        """Say that an optimizer's model is about to run, and that the run has had no backward pass."""
        self._calls += 1
        is_due = self._calls <= _FIRST_CALLS or self._calls.bit_count() == 1
        if not is_due or self.has_searched or not self._context.sampling.may_copy():
            return
        parameters = list(parameters_of(model).values())
        probes = parameters[:: -(len(parameters) // PROBES + 1)]
        copies: list[torch.Tensor] = [values for values in map(some_floats, probes) if values is not None]
        key = id(model), self._loads.loads

        def deliver(parts: list[list[float]]) -> None:
            values = [value for part in parts for value in part]
            self._changes += differ(self._latest.get(key, values), values)
            self._latest[key] = values

        self._courier.send(copies, deliver)
