"""Copies a few values of what no optimizer updates, on the ranks of a data-parallel job: buffers and frozen parts.

The copies stay on the device until the run ends.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import nn

from conformance.watching.bounds import forget_oldest
from conformance.watching.events import START
from conformance.watching.gauges.states import some_floats
from conformance.watching.measures.state import Fixture, RankFixtures
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.guard import Arguments
from conformance.watching.runtime.places import here
from conformance.watching.runtime.static import class_name
from conformance.watching.runtime.tensors import learns, read
from conformance.watching.runtime.torch_private import BUFFERS
from conformance.watching.sensors.loaders import OpenPass
from conformance.watching.sensors.models import (
    Models,
    children_of,
    is_training,
    modules_of,
    own_parameters,
    settings_of,
)

_MOST_MODELS = 16
_PROBES = 16
_MOST_EVALUATIONS = 8
_SHARING = ("forward_sync_buffers", "broadcast_buffers")
"""The setting of `DistributedDataParallel` by which it shares its buffers out, under its new name and its old one."""


class _Copy(NamedTuple):
    name: str
    values: torch.Tensor


@dataclass
class _Model:
    model: Callable[[], nn.Module | None]
    first: list[_Copy] | None = None
    """After an update, by when a wrapper has shared out what it does."""
    later: list[_Copy] | None = None


class FixtureGauge:
    def __init__(self, context: Context, models: Models) -> None:
        self._context = context
        self._layout = models
        self._models: dict[int, _Model] = {}
        self._began = START
        self._first_at = 0
        """In updates."""
        self._unshared: dict[int, Callable[[], nn.Module | None]] = {}
        """The models whose wrappers leave each rank its own buffers."""
        self._statistics: list[_Copy] = []
        self._evaluated = START
        self._evaluations_left = _MOST_EVALUATIONS

    def attach(self) -> None:
        wrapper = nn.parallel.DistributedDataParallel
        self._context.patcher.wrap(wrapper, "__init__", lambda args, _: args, self._wrapper_made)

    def _wrapper_made(self, args: Arguments, _: object, error: BaseException | None) -> None:
        if error is None and any(settings_of(args[0]).get(name) is False for name in _SHARING):
            model = self._layout.unwrap(args[0])
            self._unshared |= {id(part): ref(part) for part in (model, *dict(children_of(model)).values())}
            forget_oldest(self._unshared)

    def note_model(self, model: nn.Module, opened: OpenPass | None) -> None:
        """Say that an outermost module is about to run in new circumstances."""
        position = self._context.position
        if position.world_size == 1 or not self._context.sampling.may_copy():
            return
        if not position.updates:
            if len(self._models) < _MOST_MODELS and (opened is not None or torch.is_grad_enabled()):
                self._models.setdefault(id(model), _Model(ref(model)))
                self._began = position.when(self._began.place or here())
            return
        self.look()
        is_evaluation = not torch.is_grad_enabled() and not is_training(model) and opened is not None
        is_unshared = id(model) in self._unshared and self._unshared[id(model)]() is model
        if is_evaluation and is_unshared and self._evaluations_left and self._evaluated.step != position.step:
            self._evaluations_left -= 1
            means = {name: tensor for name, tensor in _fixtures_of(model).items() if name.endswith(".running_mean")}
            self._statistics = _copies_of(means)
            self._evaluated = position.when(here())

    def look(self) -> None:
        """Copy the values once after an update, and once more after further ones. Call it when a pass has ended."""
        updates = self._context.position.updates
        if not updates or not self._layout.is_data_parallel or not self._context.sampling.may_copy():
            return
        self._first_at = self._first_at or updates
        for known in self._models.values():
            model = known.model()
            if model is not None and known.first is None:
                known.first = _copies_of(_fixtures_of(model))
            elif model is not None and known.later is None and updates > self._first_at:
                known.later = _copies_of(_fixtures_of(model))

    def finish(self) -> None:
        layout = self._layout
        if not layout.is_data_parallel or layout.is_sharded or layout.same_batch_as:
            return
        constants = []
        for known in self._models.values():
            later = dict(_read(known.later or []))
            constants += [first for first in _read(known.first or []) if first.values == later.get(first.name)]
        self._context.emit(RankFixtures(constants, self._began, _read(self._statistics), self._evaluated))


def _fixtures_of(model: nn.Module) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {}
    for path, module in modules_of(model):
        prefix = f"{class_name(model)}.{path}".removesuffix(".")
        buffers: Any = settings_of(module).get(BUFFERS, {})
        frozen = [(name, tensor) for name, tensor in own_parameters(module) if not learns(tensor)]
        found |= {f"{prefix}.{name}": tensor for name, tensor in (*buffers.items(), *frozen) if tensor is not None}
    return found


def _copies_of(tensors: dict[str, torch.Tensor]) -> list[_Copy]:
    names = list(tensors)[:: len(tensors) // _PROBES + 1]
    return [_Copy(name, values) for name in names if (values := some_floats(tensors[name])) is not None]


def _read(copies: list[_Copy]) -> list[Fixture]:
    return [Fixture(copy.name, read(copy.values)) for copy in copies]
