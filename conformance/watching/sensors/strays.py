"""Searches a backward pass's graph for parameters that no optimizer has."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from weakref import ref

import torch
from torch import nn

from conformance.watching.bounds import KEPT, forget_oldest
from conformance.watching.events import GraphSearch, Stray
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.guard import Arguments
from conformance.watching.runtime.places import programs_frames
from conformance.watching.runtime.static import attributes_of, is_a
from conformance.watching.runtime.tensors import (
    Stamp,
    copy_some_values,
    differ,
    gradient_stamp,
    read,
    shape_of,
    version_of,
)
from conformance.watching.sampling import FIRST_SEARCHES, ReadAllowance
from conformance.watching.sensors.graph import Graph
from conformance.watching.sensors.listener import Listener
from conformance.watching.sensors.models import Models, Named, Slot, is_training, keeps_statistics, own_parameters
from conformance.watching.sensors.updaters import Updaters
from spec.profiling.statements import statements_of

_COMPARED_AT = (2, FIRST_SEARCHES)
"""The sightings at which a stray's values are compared with its first ones."""
_MOST_COPIED = 8192
_FILLING = frozenset({"ModuleList", ".ModuleList", ".append"})
_IN_PASSING = ("<listcomp>", "<genexpr>", "__setstate__")
_MOST_CHANGES_IN_SET_UP = 12
"""Each of a model's nested parts may initialise a parameter again."""


@dataclass
class _Seen:
    stray: Stray
    slot: Slot | None
    """`None` for one that is in no model, or that an engine takes out of it at times."""
    gradient: Stamp | None
    version: int
    values: torch.Tensor | None
    reads: ReadAllowance
    sightings: int = 0
    is_changed: bool = False
    engines_slot: Slot | None = None
    """Where it belongs, if an engine takes it out at times. Its gradient need not grow in place then."""


class Strays:
    def __init__(self, context: Context, models: Models, updaters: Updaters) -> None:
        self.listener = Listener()
        self._context = context
        self._models = models
        self._updaters = updaters
        self._numbers = count()
        self._has_found_any = False
        self._seen: dict[int, _Seen] = {}
        """By the parameter's id."""
        self._copied: dict[int, Callable[[], object]] = {}
        """By their ids, the layers that were copied or unpickled. That sets their parameters' versions back."""

    def attach(self) -> None:
        self._context.patcher.wrap(nn.Module, "__setstate__", lambda args, _: args, self._after_copying)

    def _after_copying(self, args: Arguments, _: object, error: BaseException | None) -> None:
        if error is None and own_parameters(args[0]) and not _is_cloning():
            self._copied[id(args[0])] = ref(args[0])
            forget_oldest(self._copied, _MOST_COPIED)

    def search(self, graph: Graph, place: str) -> bool:
        """Emit what the graph shows, and return whether it has fed a tensor that is no model's parameter."""
        updaters = self._updaters
        unowned = [leaf for leaf in graph.leaves if not updaters.is_owned(id(leaf))]
        feeds_inputs = any(gradient_stamp(leaf) and not _is_parameter(leaf) for leaf in unowned)
        parameters = {id(leaf): leaf for leaf in unowned if _is_parameter(leaf)}
        if not updaters.has_had_optimizer:
            return feeds_inputs
        named: dict[int, Named] = {}
        if not all(key in self._seen and _is_same(self._seen[key], leaf) for key, leaf in parameters.items()):
            # An engine may have put stand-ins in the graph, or other parameters in the optimizer.
            for tracked in list(updaters.awake.values()):
                updaters.read(tracked)
            named = self._models.by_id()
            behind = [entry for entry in named.values() if id(entry.stand_in) in parameters]
            stand_ins = {id(entry.stand_in) for entry in behind}
            tensors = [leaf for key, leaf in parameters.items() if key not in stand_ins]
            tensors += [entry.parameter for entry in behind]
            parameters = {id(tensor): tensor for tensor in tensors if not updaters.is_owned(id(tensor))}
        strays = []
        for key, tensor in parameters.items():
            seen = self._sight(tensor, named.get(key)) if gradient_stamp(tensor) else None
            if seen is not None and not seen.is_changed:
                strays.append(seen.stray)
            if seen is not None and seen.slot is None and seen.engines_slot is None:
                feeds_inputs = True  # An attack may make its perturbation an `nn.Parameter`.
        if strays and self._context.position.updates and not self._has_found_any:
            self._has_found_any = True
            self.listener.first_stray_found()
        self._look_at_those_in_models()
        adopted = tuple(seen.stray.number for seen in self._seen.values() if seen.is_changed)
        self._context.emit(GraphSearch(tuple(strays), adopted, self._context.position.when(place)))
        return feeds_inputs

    def _sight(self, tensor: torch.Tensor, named: Named | None) -> _Seen | None:
        seen = self._seen.get(id(tensor))
        if seen is None or not (_is_same(seen, tensor) or _is_engines_same(seen, named)):
            if len(self._seen) >= KEPT or not self._context.sampling.may_copy():
                return None
            seen = self._seen[id(tensor)] = self._first_sight(tensor, named)
        seen.gradient = gradient_stamp(tensor)
        seen.sightings += 1
        seen.is_changed |= version_of(tensor) != seen.version
        if not seen.is_changed and seen.sightings in _COMPARED_AT and self._context.sampling.may_read(seen.reads):
            seen.is_changed = differ(read(seen.values), read(copy_some_values(tensor)))
        return seen

    def _first_sight(self, tensor: torch.Tensor, named: Named | None) -> _Seen:
        if named is None:
            stray = Stray(next(self._numbers), f"a parameter of shape {tuple(shape_of(tensor) or ())}")
        else:
            is_of_batch_norm = keeps_statistics(named.module)
            stray = Stray(
                next(self._numbers),
                named.name,
                is_in_eval_mode=not is_training(named.module),
                is_of_batch_norm=is_of_batch_norm,
                layer=id(named.module),
                was_trained=version_of(tensor) > _MOST_CHANGES_IN_SET_UP,
                is_a_copy=self._copied.get(id(named.module), type(None))() is named.module,
            )
        is_in_its_slot = named is not None and named.stand_in is None and named.slot.tensor() is tensor
        slot = named.slot if named is not None and is_in_its_slot else None
        seen = _Seen(stray, slot, None, version_of(tensor), copy_some_values(tensor), ReadAllowance(len(_COMPARED_AT)))
        if named is not None and named.stand_in is not None:
            seen.engines_slot = named.slot
        return seen

    def _look_at_those_in_models(self) -> None:
        """Find the changes to strays that are not in this graph, and forget those that are gone."""
        for key, seen in list(self._seen.items()):
            seen.is_changed |= self._updaters.is_owned(key)
            if seen.slot is not None and (tensor := seen.slot.tensor()) is not None:
                seen.is_changed |= id(tensor) != key or version_of(tensor) != seen.version
            elif seen.slot is not None or len(self._seen) > KEPT // 2:
                del self._seen[key]


def _is_cloning() -> bool:
    """Return whether `deepcopy` was called to fill a `ModuleList`, as for the layers of a transformer."""
    outside = (frame for frame in programs_frames() if frame.f_code.co_filename != copy.__file__)
    caller = next((frame for frame in outside if frame.f_code.co_name not in _IN_PASSING), None)
    if caller is None or "ModuleList" not in caller.f_code.co_names:
        return False
    statement = statements_of(caller.f_code).at(caller.f_lasti)
    return statement is not None and not _FILLING.isdisjoint(statement.uses)


def _is_parameter(tensor: torch.Tensor) -> bool:
    return is_a(tensor, torch.nn.Parameter) or attributes_of(tensor).get("_is_param") is True


def _is_engines_same(seen: _Seen, named: Named | None) -> bool:
    """Return whether an engine keeps this parameter for the same place in the same module as the one that was seen."""
    slot = seen.engines_slot
    return slot is not None and named is not None and slot.holder() is named.module and slot.key == named.slot.key


def _is_same(seen: _Seen, tensor: torch.Tensor) -> bool:
    """Return whether this is the tensor that was seen, and not a new one at its address."""
    if seen.slot is not None:
        return seen.slot.tensor() is tensor
    # No optimizer clears a stray's gradient, so it grows in place.
    now = gradient_stamp(tensor)
    before = seen.gradient
    return now is not None and before is not None and now.identity == before.identity and now.version > before.version
