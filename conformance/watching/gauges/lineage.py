"""Numbers the weights of models, so that a model that starts afresh counts as another one."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from math import dist, hypot
from weakref import ref

import torch
from torch import nn

from conformance.watching.bounds import forget_oldest
from conformance.watching.gauges.loads import LoadGauge
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.tensors import copy_some_values, learns, read, shape_of
from conformance.watching.runtime.values import numbers_on_host, unseen
from conformance.watching.sampling import ReadAllowance
from conformance.watching.sensors.models import modules_of, own_parameters

_READS = 8
_FAR = 0.5
"""Training between the end of one pass and the start of the next moves weights by less than this share."""


@dataclass
class _Lineage:
    model: Callable[[], nn.Module | None]
    number: int
    values: torch.Tensor | None = None
    """Some of its weights, as its latest pass left them."""
    loads: int = 0
    optimizers: int = 0


class Lineages:
    def __init__(self, context: Context, loads: LoadGauge, count_optimizers: Callable[[], int]) -> None:
        self._context = context
        self._loads = loads
        self._count_optimizers = count_optimizers
        self._numbers = count()
        self._known: dict[int, _Lineage] = {}
        self._in_training: _Lineage | None = None
        self._reads = ReadAllowance(_READS)

    def number_of(self, model: nn.Module, *, may_start_afresh: bool) -> int:
        lineage = self._known.get(id(model))
        if lineage is None or lineage.model() is not model:
            lineage = self._known[id(model)] = _Lineage(ref(model), next(self._numbers))
            forget_oldest(self._known)
        elif may_start_afresh and self._has_started_afresh(lineage, model):
            lineage.number = next(self._numbers)
        if may_start_afresh:
            self._in_training = lineage
            lineage.loads = self._loads.loads
            lineage.optimizers = self._count_optimizers()
        return lineage.number

    def note_training_so_far(self) -> None:
        """Keep some weights of the model that is being trained. Call it when a pass that trains has ended."""
        lineage = self._in_training
        model = None if lineage is None else lineage.model()
        if lineage is not None and model is not None and self._context.sampling.may_copy():
            lineage.values = _some_weights(model)

    def _has_started_afresh(self, lineage: _Lineage, model: nn.Module) -> bool:
        """Return True unless the weights are known to go on from where training has left them."""
        if lineage.loads != self._loads.loads or lineage.values is None or not self._context.sampling.may_copy():
            return True
        is_new_optimizer = lineage.optimizers != self._count_optimizers()
        before = self._read(lineage.values, may_wait=is_new_optimizer)
        now = self._read(_some_weights(model), may_wait=is_new_optimizer)
        return len(before) != len(now) or not dist(before, now) < _FAR * hypot(*before)

    def _read(self, values: torch.Tensor | None, *, may_wait: bool) -> list[float]:
        with unseen():
            if values is not None and values.is_cpu and not values.is_complex():
                return numbers_on_host(values)
        return read(values) if may_wait and self._context.sampling.may_read(self._reads) else []


def _some_weights(model: nn.Module) -> torch.Tensor | None:
    parameters = (tensor for _, module in modules_of(model) for _, tensor in own_parameters(module))
    matrices = (tensor for tensor in parameters if learns(tensor) and len(shape_of(tensor) or ()) > 1)
    return copy_some_values(next(matrices, None))
