"""Observes what is read from files, and what modules and optimizers load."""

from dataclasses import replace
from functools import partial
from math import dist, hypot, isnan
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import nn
from torch.optim import Optimizer

from conformance.watching.bounds import forget_oldest
from conformance.watching.events import When
from conformance.watching.gauges.files import FileGauge
from conformance.watching.gauges.ledger import ParameterLedger, size_of
from conformance.watching.gauges.states import (
    PROBES,
    describe_optimizer,
    describe_schedule,
    is_own_memory,
    key_of,
    layers_filled,
    parameters_of,
    shapes_of,
    some_floats,
    tables_in,
    tensors_of,
    versions_of,
)
from conformance.watching.measures.state import (
    FileRead,
    LoadedNan,
    LoadUndone,
    OptimizerLoad,
    ScalerLoad,
    StaleSave,
    WeightsLoad,
)
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.courier import Courier
from conformance.watching.runtime.guard import Arguments, Keywords
from conformance.watching.runtime.patching import argument
from conformance.watching.runtime.places import here, users_call
from conformance.watching.runtime.static import attributes_of, class_name, is_a
from conformance.watching.runtime.tensors import (
    shape_of,
)
from conformance.watching.runtime.torch_private import READERS, WRITERS
from conformance.watching.sensors.optimizers import OptimizerSensor

_MOST_LOADS = 64
"""A loop may load at every step, as into a target network. Of those of one line, only so many are looked at."""
_UNRELATED = 0.9
"""Values that are this far apart, as a share of their size, have nothing in common."""


class _Taken(NamedTuple):
    """A call of `state_dict`."""

    module: "ref[nn.Module]"
    updates: int
    versions: int


class _Loaded(NamedTuple):
    module: "ref[nn.Module]"
    values: dict[str, torch.Tensor]
    when: When
    updates: int


class LoadGauge:
    def __init__(
        self, context: Context, courier: Courier, ledger: ParameterLedger, optimizers: OptimizerSensor
    ) -> None:
        self.loads = 0
        """How many states modules have loaded."""
        self.unconfirmed: dict[int, _Loaded] = {}
        """By the module's id: the loads since the last backward pass."""
        self.files = FileGauge(context, courier, ledger)
        self._context = context
        self._courier = courier
        self._ledger = ledger
        self._optimizers = optimizers
        self._taken: dict[int, _Taken] = {}
        """By the ids of the state's tensors. A module's latest is also under the module's id."""
        self._loads_by_place: dict[str, int] = {}
        self._has_unused_file = False

    def attach(self) -> None:
        wrap = self._context.patcher.wrap
        for name in READERS:
            wrap(torch.serialization, name, lambda *_: True, self._after_reading)
        for name in WRITERS:
            wrap(torch.serialization, name, self._before_saving)
        wrap(nn.Module, "state_dict", _outermost, self._after_taking)
        wrap(nn.Module, "load_state_dict", self._before_loading, self._after_loading)
        wrap(Optimizer, "load_state_dict", lambda args, _: args, self._after_loading_optimizer)
        wrap(torch.amp.GradScaler, "load_state_dict", lambda *_: self._context.emit(ScalerLoad()))

    def _after_reading(self, _: object, contents: Any, error: BaseException | None) -> None:
        if error is not None:
            return
        tables = tables_in(contents)
        self.files.note_file(tables)
        optimizers = tuple(filter(None, map(describe_optimizer, tables)))
        schedules = tuple(filter(None, map(describe_schedule, tables)))
        self._has_unused_file |= any(tensors_of(table) for table in tables)
        if optimizers or any(schedule.position for schedule in schedules):
            has_weights = any(name.endswith("weight") for table in tables for name in tensors_of(table))
            has_scaler = any(dict.__contains__(table, "growth_interval") for table in tables)
            when = self._context.position.when(here())
            self._context.emit(FileRead(optimizers, has_weights, when, has_scaler, schedules))

    def note_sample(self, matrices: dict[str, torch.Tensor]) -> None:
        """Say that a file with these matrices has been read, of which the program gets other copies."""
        self.files.note_file([matrices], are_the_programs=False)
        self._has_unused_file |= bool(matrices)

    def is_a_modules(self, state: Any) -> bool:
        """Return whether a state is one that `state_dict()` has returned, and no copy of it."""
        return key_of(list(tensors_of(state).values())) in self._taken

    def _after_taking(self, module: nn.Module, state: Any, error: BaseException | None) -> None:
        tensors = list(tensors_of(state).values()) if error is None else []
        if tensors:
            taken = _Taken(ref(module), self._context.position.updates, versions_of(tensors))
            for key in (key_of(tensors), id(module)):
                self._taken.pop(key, None)
                self._taken[key] = taken
            forget_oldest(self._taken, 1024)

    def _before_saving(self, args: Arguments, _: object) -> None:
        """Look for a state that was taken before the last updates, and has followed them."""
        for table in tables_in(args[0]):
            given = tensors_of(table)
            taken = self._taken.get(key_of(list(given.values())))
            module = None if taken is None else taken.module()
            latest = self._taken.get(id(module))
            if module is not None and latest is not None and (updates := self._updates_since(latest, module)):
                if is_own_memory(given, module) and versions_of(list(given.values())) != latest.versions:
                    self._context.emit(StaleSave(class_name(module), updates, self._context.position.when(here())))
                return

    def _updates_since(self, taken: _Taken, module: nn.Module) -> int:
        updates = self._context.position.updates - taken.updates
        entries = filter(None, map(self._ledger.entry_of, parameters_of(module).values() if updates else ()))
        return updates if any(entry.account.is_meant_to_learn for entry in entries) else 0

    def _before_loading(self, args: Arguments, kwargs: Keywords) -> tuple[nn.Module, Any, WeightsLoad] | None:
        module = args[0]
        state = argument(args, kwargs, 1, "state_dict")
        self.loads += 1
        place = here()
        count = self._loads_by_place[place] = self._loads_by_place.get(place, 0) + 1
        forget_oldest(self._loads_by_place)
        self.unconfirmed.clear()  # Another load, of a part or of the whole, may change them on purpose.
        if not is_a(state, dict) or count > _MOST_LOADS:
            self.files.note_load(module, state)
            return None
        position = self._context.position
        event = WeightsLoad(
            id(module),
            class_name(module),
            given=dict.__len__(state),
            follows_a_file=self._has_unused_file,
            is_users_start=not position.updates and position.world_size == 1 and bool(users_call()),
            when=position.when(place),
        )
        self._has_unused_file = False
        return module, state, self._with_own_memory(event, module, tensors_of(state))

    def _with_own_memory(self, event: WeightsLoad, module: nn.Module, given: dict[str, torch.Tensor]) -> WeightsLoad:
        tensors = list(given.values())
        taken = self._taken.get(key_of(tensors)) or self._taken.get(id(module))
        if taken is None or not is_own_memory(given, module):
            return event
        has_changed = versions_of(tensors) != taken.versions
        updates = self._updates_since(taken, module) if has_changed else 0
        if has_changed and not updates:
            return event  # They were filled in place, as by a distributed checkpoint or an average.
        return replace(event, is_own_memory=True, updates_since_taken=updates)

    def _after_loading(self, token: tuple[nn.Module, Any, WeightsLoad], keys: Any, error: BaseException | None) -> None:
        module, state, event = token
        if error is None:
            self.files.note_load(module, state)
        if error is not None or not is_a(keys, tuple):
            return
        missing_keys, unexpected_keys = keys
        own = parameters_of(module)
        given = tensors_of(state)
        event = replace(
            event,
            taken=event.given - len(unexpected_keys),
            missing=shapes_of(own, missing_keys),
            unexpected=shapes_of(given, unexpected_keys),
            lacks_statistics=any(key.replace(".running_var", ".weight") in given for key in missing_keys),
            size=sum(map(size_of, own.values())),
            layers=layers_filled(module, set(missing_keys)),
        )
        self._context.emit(event)
        loaded = [name for name in own if name in given and len(shape_of(own[name]) or ()) > 1]
        probes = loaded[:: len(loaded) // PROBES + 1] if self._context.sampling.may_copy() else []
        values = {name: copy for name in probes if (copy := some_floats(own[name])) is not None}
        if values and (event.follows_a_file or event.is_users_start):
            self.unconfirmed[id(module)] = _Loaded(ref(module), values, event.when, self._context.position.updates)
            self._courier.send(list(values.values()), partial(self._look_for_nan, event))

    def _look_for_nan(self, load: WeightsLoad, values: list[list[float]]) -> None:
        if any(isnan(value) for part in values for value in part):
            self._context.emit(LoadedNan(load.name, load.when))

    def confirm(self) -> None:
        """Compare the weights that were loaded with those that a backward pass is about to train."""
        while self.unconfirmed:
            _, loaded = self.unconfirmed.popitem()
            module = loaded.module()
            if module is not None and loaded.updates == self._context.position.updates:
                self._compare(class_name(module), loaded, parameters_of(module))

    def _compare(self, name: str, loaded: _Loaded, own: dict[str, torch.Tensor]) -> None:
        pairs = [(before, some_floats(own.get(key))) for key, before in loaded.values.items()]
        tensors = [tensor for before, after in pairs if after is not None for tensor in (before, after)]
        when = loaded.when

        def deliver(values: list[list[float]]) -> None:
            compared = [pair for pair in zip(values[::2], values[1::2], strict=True) if len(pair[0]) == len(pair[1])]
            undone = sum(dist(before, after) > _UNRELATED * hypot(*before) > 0 for before, after in compared)
            if undone > len(pairs) / 2:
                self._context.emit(LoadUndone(name, when))

        if self._context.sampling.may_copy():
            self._courier.send(tensors, deliver)

    def _after_loading_optimizer(self, args: Arguments, _: object, error: BaseException | None) -> None:
        saved = describe_optimizer(attributes_of(args[0])) if error is None else None
        if saved is not None:
            self.files.note_optimizer_load()
            updater = self._optimizers.add(args[0]).updater
            self._context.emit(OptimizerLoad(updater, saved, self._context.position.when(here())))


def _outermost(args: Arguments, kwargs: Keywords) -> Any:
    """Return the module, unless this call of `state_dict` only adds a part to another's."""
    return args[0] if len(args) == 1 and kwargs.get("destination") is None else None
