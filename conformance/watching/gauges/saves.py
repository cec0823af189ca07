"""Compares what is saved with what was trained."""

import linecache
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import count
from math import hypot
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import nn

from conformance.watching.bounds import forget_oldest
from conformance.watching.gauges.ledger import ParameterLedger
from conformance.watching.gauges.loads import LoadGauge
from conformance.watching.gauges.omissions import Omissions
from conformance.watching.gauges.saved import Name, SavedFile, SavedTensor, name_of, read_saved
from conformance.watching.gauges.states import parameters_of, some_floats
from conformance.watching.measures.state import ModelSaved, PartsUnsaved, Weighed
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.courier import Courier
from conformance.watching.runtime.places import here, programs_frames
from conformance.watching.runtime.static import class_name
from conformance.watching.runtime.tensors import learns, shape_of, version_of
from conformance.watching.runtime.torch_private import WRITERS
from conformance.watching.sensors.models import is_training
from conformance.watching.sensors.updaters import Updaters
from spec.profiling.places import is_users

_MOST_MODELS = 8
_MOST_FIRST_LOOKS = 64
_PROBES = 4
_MOST_COPIES = 4
_FEWEST_UPDATES = 8
_INITIALIZING = range(1, 5)
"""So many changes in place have made a new layer's weight. A clone has had none."""
_UNRELATED = 0.3
"""The cosine below which weights have nothing in common."""
_KEPT_ON_PURPOSE = re.compile(
    r"(?i)(?<![a-z])(init|ref(?![a-z])|reference|teacher|rewind|ticket|untrained|baseline|theta_?0)"
)


class _Probe(NamedTuple):
    """One of a model's matrices, as training began."""

    key: str
    name: Name
    first: torch.Tensor


@dataclass
class _Model:
    model: Callable[[], nn.Module | None]
    number: int
    probes: list[_Probe]
    """Empty once weights from after its first evaluation have been saved."""
    updates_before: int
    early: dict[str, torch.Tensor | None] = field(default_factory=dict)
    """By a probe's key, its values at that evaluation."""


class SaveGauge:
    def __init__(
        self, context: Context, courier: Courier, ledger: ParameterLedger, loads: LoadGauge, updaters: Updaters
    ) -> None:
        self._context = context
        self._courier = courier
        self._loads = loads
        self._omissions = Omissions(ledger, updaters)
        self._models: dict[int, _Model] = {}
        self._numbers = count()
        self._first_looks_left = _MOST_FIRST_LOOKS

    def attach(self) -> None:
        for name in WRITERS:
            self._context.patcher.wrap(torch.serialization, name, lambda args, _: self.before_saving(args[0]))

    def note_model(self, model: nn.Module) -> None:
        """Say that a model that learns is about to run."""
        known = self._models.get(id(model))
        if not self._context.sampling.may_copy():
            return
        if known is not None and known.model() is model:
            is_evaluation = not torch.is_grad_enabled() and not is_training(model)
            if is_evaluation and not known.early and known.probes and self._has_updated(known):
                own = parameters_of(model)
                known.early = {probe.key: some_floats(own.get(probe.key)) for probe in known.probes}
            return
        if not self._first_looks_left or not torch.is_grad_enabled():
            return
        self._first_looks_left -= 1
        own = parameters_of(model)
        keys = [key for key, tensor in own.items() if learns(tensor) and len(shape_of(tensor) or ()) > 1]
        copies = {key: some_floats(own[key]) for key in keys[:: len(keys) // _PROBES + 1]}
        probes = [_Probe(key, name_of(key), values) for key, values in copies.items() if values is not None]
        self._models[id(model)] = _Model(ref(model), next(self._numbers), probes, self._context.position.updates)
        forget_oldest(self._models, _MOST_MODELS)

    def _has_updated(self, known: _Model) -> bool:
        return self._context.position.updates > known.updates_before

    def before_saving(self, contents: Any) -> None:
        position = self._context.position
        trained = [known for known in self._models.values() if self._has_updated(known)]
        if not trained or not self._context.sampling.may_copy():
            return
        file = read_saved(contents)
        if not file.tensors:
            return
        alive = [(known, model) for known in trained if (model := known.model()) is not None]
        for known, model in alive:
            if known.probes and position.updates >= known.updates_before + _FEWEST_UPDATES:
                self._compare(known, model, file)
        parts = self._omissions.after(file, [model for _, model in alive])
        if parts is not None:
            self._context.emit(PartsUnsaved(parts, position.when(here())))

    def _compare(self, known: _Model, model: nn.Module, file: SavedFile) -> None:
        own = parameters_of(model)
        tensors = []
        copies: list[SavedTensor] = []
        for probe in known.probes:
            now = some_floats(own.get(probe.key))
            if now is None:
                continue
            for saved in file.like(probe.name, own[probe.key])[:_MOST_COPIES]:
                values = some_floats(saved.tensor)
                if values is None:
                    known.probes = []  # It may well be the trained one.
                    self._context.emit(ModelSaved(known.number, class_name(model), Weighed.OTHER))
                    return
                early = known.early.get(probe.key)
                tensors += [probe.first, probe.first if early is None else early, now, values]
                copies.append(saved)
        if not copies:
            return
        words = " ".join([_users_line(), *(saved.under for saved in copies)])
        is_kept_on_purpose = bool(_KEPT_ON_PURPOSE.search(words))
        is_new = all(self._loads.is_a_modules(one.table) and version_of(one.tensor) in _INITIALIZING for one in copies)
        when = self._context.position.when(here())
        has_optimizer = bool(file.optimized)
        blank = ModelSaved(known.number, class_name(model), Weighed.OTHER, when, has_optimizer, "best" in words.lower())

        def deliver(values: list[list[float]]) -> None:
            first, early, now, saved = ([value for part in values[start::4] for value in part] for start in range(4))
            if first == now or not len(first) == len(now) == len(saved):
                return
            weights = Weighed.EARLY if first != early == saved else _weigh(first, now, saved, is_new=is_new)
            if weights is Weighed.OTHER:
                known.probes = []
            if weights is Weighed.OTHER or not is_kept_on_purpose:
                self._context.emit(replace(blank, weights=weights))

        self._courier.send(tensors, deliver)


def _weigh(first: list[float], now: list[float], saved: list[float], *, is_new: bool) -> Weighed:
    if saved == first:
        return Weighed.FIRST
    if is_new and _are_unrelated(saved, first) and _are_unrelated(saved, now):
        return Weighed.UNRELATED
    return Weighed.OTHER


def _are_unrelated(one: list[float], other: list[float]) -> bool:
    return sum(a * b for a, b in zip(one, other, strict=True)) < _UNRELATED * hypot(*one) * hypot(*other)


def _users_line() -> str:
    frame = next((frame for frame in programs_frames() if is_users(frame.f_code.co_filename)), None)
    return "" if frame is None else linecache.getline(frame.f_code.co_filename, frame.f_lineno)
