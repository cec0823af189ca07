"""Copies a few values of each parameter now and then, for the ranks to be compared when they have ended.

The copies stay on the device until then, so no rank waits for its device or for another rank.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from types import NoneType
from typing import Any, NamedTuple
from weakref import ref

import torch

from conformance.watching.bounds import forget_oldest
from conformance.watching.events import Aspect, Footprint, Replica, Weights, When
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.places import here
from conformance.watching.runtime.static import attributes_of
from conformance.watching.runtime.tensors import copy_some_values, differ, is_sharded, read
from conformance.watching.runtime.torch_private import STEP_HOOKS
from conformance.watching.sensors.models import Models
from conformance.watching.sensors.updaters import Followed, Tracked, groups_of

_MOST_OPTIMIZERS = 4
_EARLY_UPDATES = 2
_EVERY = 50
_VALUES_IN_ALL = 8192
"""They are divided between the parameters, within these bounds for each."""
_FEWEST_VALUES = 4
_MOST_VALUES = 32
_TRAIL = 1024
"""So many of the latest updates leave a footprint. It has to span the longest time between two averagings."""
_FOOTPRINT_VALUES = 8
_SHARDED = "Each rank holds its own share of some weights, so those cannot be compared."


class _Sample(NamedTuple):
    updates: int
    when: When
    values: list[torch.Tensor | None]


class _Footprint(NamedTuple):
    update: int
    before: torch.Tensor | None
    after: torch.Tensor | None


@dataclass
class _History:
    names: list[str]
    local: list[int]
    loose: list[int]
    early: list[_Sample] = field(default_factory=list)
    late: deque[_Sample] = field(default_factory=lambda: deque(maxlen=3))
    last: _Sample | None = None
    probe: Followed | None = None
    """A parameter that learns. It shows whether anything has changed the weights after the last update."""
    probe_before_update: torch.Tensor | None = None
    trail: deque[_Footprint] = field(default_factory=lambda: deque(maxlen=_TRAIL))
    probe_at_the_end: torch.Tensor | None = None
    keeper: Callable[[], "_Keeper | None"] = NoneType


class _Keeper:
    """Takes the last sample when an optimizer goes, which is often before the program ends.

    The optimizer holds it, as a hook that does nothing. So it keeps no parameter alive that the optimizer does not.
    """

    def __init__(self, take_last_sample: Callable[[list[torch.Tensor]], object]) -> None:
        self.groups: list[dict[str, Any]] = []
        self._take_last_sample = take_last_sample

    def __call__(self, *_: object) -> None:
        pass

    def parameters(self) -> list[torch.Tensor]:
        return [tensor for group in self.groups for tensor in group["params"]]

    def close(self) -> None:
        if self.groups:
            self._take_last_sample(self.parameters())
            self.groups = []

    __del__ = close

    def __reduce__(self) -> tuple[Any, ...]:
        return _Keeper, (id,)  # A copy has no groups, so it never takes a sample.


class Replicas:
    def __init__(self, context: Context, models: Models) -> None:
        self._context = context
        self._models = models
        self._histories: dict[int, _History] = {}

    def before_update(self, tracked: Tracked) -> None:
        if not tracked.steps:
            self._begin(tracked)
        history = self._histories.get(tracked.number)
        if history is None or (keeper := history.keeper()) is None:
            return
        keeper.groups = groups_of(tracked.holder())  # Loading a state replaces them.
        if history.probe is not None:
            history.probe_before_update = self._values(history.probe.tensor(), _MOST_VALUES)
        steps = tracked.steps
        if steps <= _EARLY_UPDATES:
            history.early.append(self._sample(steps, here(), keeper.parameters()))
        elif steps.bit_count() == 1 or steps % _EVERY == 0:
            history.late.append(self._sample(steps, here(), keeper.parameters()))

    def _begin(self, tracked: Tracked) -> None:
        optimizer = tracked.holder()
        if STEP_HOOKS not in attributes_of(optimizer):
            return
        if len(self._histories) >= _MOST_OPTIMIZERS and all(history.keeper() for history in self._histories.values()):
            return
        named = self._models.by_id()
        parameters = [held.tensor for held in tracked.list_parameters(optimizer)]
        names = [named[id(one)].name if id(one) in named else f"parameter {at}" for at, one in enumerate(parameters)]
        local = [at for at, name in enumerate(names) if name in self._models.local_names]
        loose = [at for at, one in enumerate(parameters) if id(one) not in named]
        history = self._histories[tracked.number] = _History(names, local, loose)
        forget_oldest(self._histories, _MOST_OPTIMIZERS)
        patcher = self._context.patcher
        keeper = _Keeper(patcher.callback(lambda args, _: self._take_last(history, args[0]), on_any_thread=True))
        history.keeper = ref(keeper)
        patcher.on_undo(torch.optim.Optimizer.register_step_post_hook(optimizer, keeper).remove)
        if self._models.is_sharded or any(map(is_sharded, parameters)):
            self._context.cannot_follow(_SHARDED, Aspect.WEIGHTS)

    def after_update(self, tracked: Tracked) -> None:
        history = self._histories.get(tracked.number)
        if history is None:
            return
        if history.probe is None or history.probe.tensor() is None:
            fed_first = sorted(tracked.followed, key=lambda followed: not followed.has_had_gradient)
            history.probe = next((followed for followed in fed_first if not followed.is_of_the_model), None)
        if history.probe is not None:
            after = self._values(history.probe.tensor(), _MOST_VALUES)
            history.trail.append(_Footprint(tracked.steps, history.probe_before_update, after))

    def _take_last(self, history: _History, parameters: list[torch.Tensor]) -> None:
        history.last = self._sample(-1, "", parameters)
        for tensor in parameters:
            if history.probe is not None and id(tensor) == history.probe.identity:
                history.probe_at_the_end = self._values(tensor, _MOST_VALUES)

    def _sample(self, updates: int, place: str, parameters: list[torch.Tensor]) -> _Sample:
        count = max(_FEWEST_VALUES, min(_MOST_VALUES, _VALUES_IN_ALL // max(1, len(parameters))))
        values = [self._values(tensor, count) for tensor in parameters]
        return _Sample(updates, self._context.position.when(place), values)

    def _values(self, tensor: torch.Tensor | None, count: int) -> torch.Tensor | None:
        if tensor is None or self._models.is_sharded or is_sharded(tensor) or not self._context.sampling.may_copy():
            return None
        return copy_some_values(tensor, count)

    def finish(self) -> None:
        for history in self._histories.values():
            if (keeper := history.keeper()) is not None:
                keeper.close()
            if history.last is None or not history.early:
                continue
            samples = [*history.early, *history.late, history.last]
            as_updated = read(history.trail[-1].after) if history.trail else []
            event = Replica(
                history.names,
                [Weights(updates, when, list(map(read, values))) for updates, when, values in samples],
                is_data_parallel=self._models.is_data_parallel,
                ends_as_trained=bool(as_updated) and not differ(as_updated, read(history.probe_at_the_end)),
                same_batch_as=sorted(self._models.same_batch_as),
                local=history.local,
                loose=history.loose,
                trail=[Footprint(step.update, _few_of(step.before), _few_of(step.after)) for step in history.trail],
            )
            self._context.emit(event)


def _few_of(values: torch.Tensor | None) -> tuple[float, ...]:
    numbers = read(values)
    return tuple(numbers[:: len(numbers) // _FOOTPRINT_VALUES + 1])
