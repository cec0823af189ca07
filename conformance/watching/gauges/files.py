"""Finds out whether the weights in a file that was read have reached the models that they fit."""

from math import dist, hypot
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import nn

from conformance.watching.events import START, Shape
from conformance.watching.gauges.ledger import ParameterLedger
from conformance.watching.gauges.states import PROBES, parameters_of, some_floats, tensors_of
from conformance.watching.measures.state import FileUnused
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.courier import Courier
from conformance.watching.runtime.places import here
from conformance.watching.runtime.static import class_name
from conformance.watching.runtime.tensors import shape_of
from conformance.watching.words import unwrapped_name

_MOST_FILES = 8
_MOST_STATES = 4
_MOST_LOOKS = 16
_APART = 0.1
"""Of their size. A change of precision moves weights by far less."""


class _Probe(NamedTuple):
    """One of a state's matrices."""

    name: tuple[str, ...]
    shape: Shape
    identity: int | None
    """`None` if the program has another copy of it."""
    values: torch.Tensor


class FileGauge:
    def __init__(self, context: Context, courier: Courier, ledger: ParameterLedger) -> None:
        self._context = context
        self._courier = courier
        self._ledger = ledger
        self._files_left = _MOST_FILES
        self._looks_left = 0
        self._states: list[list[_Probe]] = []
        """Those of the latest file with weights that no module has loaded."""
        self._taken: list[tuple[ref[nn.Module], list[_Probe]]] = []
        """The others, each with the module that has loaded it."""
        self._loaded: set[int] = set()
        """The ids of the parameters of the modules that have loaded anything since."""
        self._is_resuming = False
        self._when = START

    def note_file(self, tables: list[dict[Any, Any]], *, are_the_programs: bool = True) -> None:
        if not self._files_left or not self._context.sampling.may_copy():
            self._states = []
            self._taken = []
            return
        self._files_left -= 1
        if states := [probes for table in tables if (probes := _probes_of(tensors_of(table), are_the_programs))]:
            self._states = states[:_MOST_STATES]
            self._taken = []
            self._looks_left = _MOST_LOOKS
            self._loaded = set()
            self._is_resuming = False
            self._when = self._context.position.when(here())

    def note_load(self, module: nn.Module, state: Any) -> None:
        if not (self._states or self._taken) or not self._looks_left:
            return
        self._looks_left -= 1
        tensors = tensors_of(state)
        given = {*map(id, tensors.values()), *map(unwrapped_name, tensors)}
        left = []
        for probes in self._states:
            if given.isdisjoint(probe.identity or probe.name for probe in probes):
                left.append(probes)
            else:
                self._taken.append((ref(module), probes))
        self._states = left
        self._loaded.update(map(id, parameters_of(module).values()))

    def note_optimizer_load(self) -> None:
        self._is_resuming = True

    def note_model(self, model: nn.Module) -> None:
        """Say that a model is about to run.

        Fine-tuning takes what it likes of a file, and resuming has to take all. A resume that takes no weights at all
        is for `state/resumed_whole`.
        """
        if self._is_resuming:  # A model that was dropped before it ran has kept nothing.
            self._states += [probes for module, probes in self._taken if module() is None]
        self._taken = []
        if not self._states or not self._looks_left or bool(self._loaded) != self._is_resuming:
            return
        self._looks_left -= 1
        own = {unwrapped_name(name): tensor for name, tensor in parameters_of(model).items()}
        fitting = [state for state in self._states if all(_fits(probe, own) for probe in state)]
        probes = [probe for state in fitting for probe in state]
        if not probes or any(self._has_weights(own[probe.name]) for probe in probes):
            return
        self._states = [state for state in self._states if not any(state is other for other in fitting)]
        if self._context.sampling.may_copy():
            self._compare(probes, own, FileUnused(class_name(model), self._when))

    def _has_weights(self, parameter: torch.Tensor) -> bool:
        """Return whether it was loaded or trained. A run that is under way may look into one of its checkpoints."""
        entry = self._ledger.entry_of(parameter)
        return id(parameter) in self._loaded or (entry is not None and entry.account.has_moved)

    def _compare(self, probes: list[_Probe], own: dict[tuple[str, ...], torch.Tensor], event: FileUnused) -> None:
        """Emit the event unless the program has copied the weights by hand."""
        tensors = []
        for probe in probes:
            if (values := some_floats(own[probe.name])) is None:
                return
            tensors += [probe.values, values]

        def deliver(values: list[list[float]]) -> None:
            pairs = zip(values[::2], values[1::2], strict=True)
            if all(dist(saved, used) > _APART * hypot(*saved) for saved, used in pairs):
                self._context.emit(event)

        self._courier.send(tensors, deliver)


def _probes_of(state: dict[str, torch.Tensor], is_the_programs: bool) -> list[_Probe]:
    shapes = {name: tuple(shape_of(tensor) or ()) for name, tensor in state.items() if name.endswith("weight")}
    names = [name for name, shape in shapes.items() if len(shape) > 1]
    return [
        _Probe(unwrapped_name(name), shapes[name], id(state[name]) if is_the_programs else None, values)
        for name in names[:: len(names) // PROBES + 1]
        if (values := some_floats(state[name])) is not None
    ]


def _fits(probe: _Probe, own: dict[tuple[str, ...], torch.Tensor]) -> bool:
    return probe.name in own and shape_of(own[probe.name]) == probe.shape
