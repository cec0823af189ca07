"""Knows what updates which parameters: each optimizer, and for a model that has none, the program's own hand."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count, islice
from types import CodeType
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch.nn.parameter import UninitializedParameter

from conformance.watching.events import Updater
from conformance.watching.runtime.static import attributes_of, class_name, is_a
from conformance.watching.runtime.tensors import Stamp, gradient_stamp, learns, version_of
from conformance.watching.sampling import ReadAllowance
from conformance.watching.sensors.listener import Listener
from conformance.watching.sensors.models import Slot

_FOLLOWED = 6
"""How many of an updater's parameters stand for all."""
_READS = 4
_MOST_SHARERS = 8
_ALWAYS_AWAKE = 16
_IDLE_PASSES = 2
_PASSES_TO_WAIT = 128
"""For the backward pass that belongs to a forward pass. An ensemble may run all its forward passes first."""


class HeldParameter(NamedTuple):
    """A parameter, and where to find it again."""

    tensor: torch.Tensor
    slot: Slot


Lister = Callable[[Any], list[HeldParameter]]
"""Returns the parameters that an optimizer or a model holds."""


@dataclass(eq=False, slots=True)
class Followed:
    """One parameter, as it was last seen."""

    number: int
    identity: int
    slot: Slot
    version: int
    gradient: Stamp | None
    is_of_the_model: bool = False
    """The optimizer updates a copy of it, such as a float32 master weight."""
    has_had_gradient: bool = False
    """A backward pass has been seen to give it one. Others may hold one from before."""
    gradient_is_unused: bool = False
    gradient_was_applied: bool = False
    is_altered: bool = False
    """An applied gradient has since been changed or replaced, and may or may not be zero now."""
    applied_values: torch.Tensor | None = None
    """Some of the gradient's values at the latest update."""
    is_written_unseen: bool = False
    """Its gradient has changed without a rise of the version counter."""
    reads: ReadAllowance = field(default_factory=lambda: ReadAllowance(_READS))

    def tensor(self) -> torch.Tensor | None:
        """Return the parameter, unless it is gone or has been replaced."""
        tensor = self.slot.tensor()
        return tensor if id(tensor) == self.identity else None


@dataclass(eq=False)
class Tracked:
    """An updater. It keeps neither its optimizer or model nor their parameters alive."""

    updater: Updater
    holder: Callable[[], Any]
    list_parameters: Lister
    is_optimizer: bool
    ids: frozenset[int] = frozenset()
    listed: int = 0
    """How many parameters it had when it was last read, counting each as often as it is listed."""
    followed: list[Followed] = field(default_factory=list)
    model_ids: frozenset[int] = frozenset()
    """The parameters of the model, if the optimizer updates copies of them."""
    took_over_from: int | None = None
    """The number of the updater by hand that this optimizer has turned out to be."""
    is_engines: bool = False
    """An engine keeps the gradients where they cannot be followed."""
    has_lazy: bool = False
    """Some of its parameters have yet to get their shapes from a forward pass."""
    updates: int = 0
    steps: int = 0
    """Those of the updates that were calls of an optimizer."""
    awake_until: int = 0
    """In examined backward passes."""

    def __post_init__(self) -> None:
        self.number = self.updater.number
        self.row = f"[Optimizer]{self.updater.name}.step"

    @property
    def first_number(self) -> int:
        """The number under which its parameters' training began."""
        return self.took_over_from or self.number

    @property
    def is_confirmed(self) -> bool:
        """Whether it is known to be an updater. A model without an optimizer may just as well be a fixed teacher."""
        return self.is_optimizer or self.updates > 0

    def has(self, identity: int) -> bool:
        return identity in self.ids or identity in self.model_ids


@dataclass(slots=True)
class Step:
    """A step that is running."""

    tracked: Tracked
    row: str
    applied: list[Followed] | None
    """The gradients that an earlier update had applied, if the step's start was examined."""
    backward_passes: int
    frame: tuple[int, CodeType] | None = None
    """The id and the code of torch's frame that calls the hooks. Holding the frame would keep its variables alive."""
    has_inner_step: bool = False


def parameters_of_optimizer(optimizer: Any) -> list[HeldParameter]:
    optimizer = innermost(optimizer)
    holder = ref(optimizer)
    return [
        HeldParameter(tensor, Slot(holder, _parameter_at, (group_index, index)))
        for group_index, group in enumerate(groups_of(optimizer))
        for index, tensor in enumerate(group.get("params", ()))
    ]


def groups_of(optimizer: Any) -> list[dict[str, Any]]:
    """Return a torch optimizer's `param_groups`. A wrapper's are those of the optimizer in it."""
    groups: list[dict[str, Any]] = attributes_of(innermost(optimizer)).get("param_groups", [])
    return groups


def innermost(optimizer: Any) -> Any:
    """Return the optimizer inside wrappers that have no groups of their own."""
    for _ in range(4):
        settings = attributes_of(optimizer)
        inner = settings.get("optimizer", settings.get("_optimizer"))
        if "param_groups" in settings or inner is None:
            break
        optimizer = inner
    return optimizer


def _parameter_at(optimizer: Any, place: tuple[int, int]) -> torch.Tensor | None:
    try:
        tensor: torch.Tensor = attributes_of(optimizer)["param_groups"][place[0]]["params"][place[1]]
    except LookupError:
        return None
    return tensor


class Updaters:
    """The run's updaters. No method's cost grows with the number of those that are out of use."""

    def __init__(self) -> None:
        self.listener = Listener()
        self.changes = 0
        """Rises whenever any optimizer's parameters do."""
        self.awake: dict[int, Tracked] = {}
        """By number: those whose gradients are looked at around each examined backward pass."""
        self.has_had_optimizer = False
        self.has_optimizer_stepped = False
        self.step: Step | None = None
        """The one that is running. `OptimizerSensor` sets it."""
        self._tracked: dict[int, Tracked] = {}
        """By the id of the optimizer or the model."""
        self._owners: dict[int, dict[int, Tracked]] = {}
        """By a parameter's id, and then by number. It lists only optimizers."""
        self.unread: dict[int, Tracked] = {}
        self._updating: dict[int, Tracked] = {}
        self._collected: deque[tuple[int, int]] = deque()
        """The garbage collector adds to it, at any time and on any thread."""
        self._numbers = count(1)
        self._optimizers = 0
        self._passes = 0

    def get(self, holder: object) -> Tracked | None:
        tracked = self._tracked.get(id(holder))
        return tracked if tracked is not None and tracked.holder() is holder else None

    def add_optimizer(self, optimizer: Any, made_at: str = "", lister: Lister = parameters_of_optimizer) -> Tracked:
        """Return an optimizer's record. The parameters of a new one are read at the next `settle`."""
        self.has_had_optimizer = True
        return self.get(optimizer) or self._add(optimizer, class_name(optimizer), made_at, lister, is_optimizer=True)

    def add_hand(self, holder: object, name: str, lister: Lister) -> Tracked:
        """Return the record of whatever may update those of a model's parameters that no optimizer has."""
        tracked = self.get(holder) or self._add(holder, f"the update of {name}", "", lister, is_optimizer=False)
        self.mark_changed(tracked)
        return tracked

    def _add(self, holder: Any, name: str, made_at: str, lister: Lister, *, is_optimizer: bool) -> Tracked:
        self._forget_collected()
        updater = Updater(next(self._numbers), name, made_at)
        self._optimizers += is_optimizer
        entry = id(holder), updater.number
        collected = self._collected
        tracked = Tracked(updater, ref(holder, lambda _: collected.append(entry)), lister, is_optimizer)
        self._tracked[id(holder)] = tracked
        self.mark_changed(tracked)
        return tracked

    def mark_changed(self, tracked: Tracked) -> None:
        self.unread[tracked.number] = tracked

    def settle(self) -> None:
        """Forget what has been collected, and read the parameters of what is new or has changed."""
        self._forget_collected()
        while self.unread:
            unread = list(self.unread.values())
            self.unread.clear()
            for tracked in sorted(unread, key=lambda tracked: not tracked.is_optimizer):
                self.read(tracked)

    def _forget_collected(self) -> None:
        while self._collected:
            key, number = self._collected.popleft()
            tracked = self._tracked.get(key)
            if tracked is not None and tracked.number == number:
                del self._tracked[key]
                self._set_ids(tracked, frozenset(), frozenset())
                for table in (self.awake, self.unread, self._updating):
                    table.pop(number, None)

    def read(self, tracked: Tracked) -> None:
        """Read an updater's parameters, and choose a few of them, from end to end of the model, to follow."""
        holder = tracked.holder()
        if holder is None:
            return
        held = tracked.list_parameters(holder)
        if not tracked.is_optimizer:
            held = [entry for entry in held if learns(entry.tensor) and id(entry.tensor) not in self._owners]
        tracked.listed = len(held)
        self._set_ids(tracked, frozenset(id(entry.tensor) for entry in held), tracked.model_ids)
        if tracked.is_engines:
            return
        ready = [entry for entry in held if not is_a(entry.tensor, UninitializedParameter)]
        tracked.has_lazy = len(ready) < len(held)
        learning = [entry for entry in ready if learns(entry.tensor)] or ready
        shared = [entry for entry in learning if len(self._owners.get(id(entry.tensor), ())) > 1]
        kept = {followed.identity: followed for followed in tracked.followed if followed.tensor() is not None}
        followed = {key: old for key, old in kept.items() if old.is_of_the_model or tracked.has(key)}
        if len(followed) > 4 * _FOLLOWED:
            followed = {key: old for key, old in followed.items() if old.is_of_the_model or old.gradient_is_unused}
        for tensor, slot in _spread(learning) + _spread(shared):
            if id(tensor) not in followed:
                state = Followed(next(self._numbers), id(tensor), slot, version_of(tensor), gradient_stamp(tensor))
                followed[id(tensor)] = state
        tracked.followed = list(followed.values())
        self.keep_awake(tracked)

    def _set_ids(self, tracked: Tracked, ids: frozenset[int], model_ids: frozenset[int]) -> None:
        before = tracked.ids | tracked.model_ids
        after = ids | model_ids
        tracked.ids = ids
        tracked.model_ids = model_ids
        if before == after or not tracked.is_optimizer:
            return
        self.changes += 1
        for identity in before - after:
            del self._owners[identity][tracked.number]
            if not self._owners[identity]:
                del self._owners[identity]
        for identity in after - before:
            self._owners.setdefault(identity, {})[tracked.number] = tracked

    def link(self, optimizer: Tracked, hand: Tracked) -> None:
        """Record that an optimizer updates copies of the parameters that seemed to be updated by hand."""
        self._set_ids(optimizer, optimizer.ids, optimizer.model_ids | hand.ids)
        for followed in hand.followed:
            followed.is_of_the_model = True
        optimizer.took_over_from = optimizer.took_over_from or hand.number
        optimizer.followed += hand.followed
        hand.followed = []
        hand.ids = frozenset()

    def give_to_engine(self, optimizer: Tracked, parameters: Iterable[torch.Tensor]) -> None:
        """Record that an engine updates these parameters through the optimizer, and keeps their gradients itself."""
        optimizer.is_engines = True
        optimizer.followed = []
        self._set_ids(optimizer, optimizer.ids, frozenset(map(id, parameters)))

    def is_owned(self, identity: int) -> bool:
        return identity in self._owners

    def owners_of(self, identities: Iterable[int]) -> dict[int, Tracked]:
        """Return the optimizers that have any of these parameters. Of many for one parameter, the latest count."""
        found = {}
        for owners in filter(None, map(self._owners.get, identities)):
            for tracked in islice(reversed(owners.values()), _MOST_SHARERS):
                found[tracked.number] = tracked
        return found

    def sharers_of(self, tracked: Tracked) -> dict[int, Tracked]:
        """Return the other optimizers that have any of an updater's followed parameters."""
        owners = self.owners_of(followed.identity for followed in tracked.followed)
        owners.pop(tracked.number, None)
        return owners

    def count_update(self, tracked: Tracked, *, is_step: bool) -> None:
        tracked.updates += 1
        tracked.steps += is_step
        if tracked.steps <= 1:
            self.has_optimizer_stepped |= is_step
            self._updating[tracked.number] = tracked
        self.listener.after_update(tracked)

    def count_optimizers(self) -> int:
        """Return how many optimizers the run has had."""
        return self._optimizers

    def count_updating(self) -> int:
        """Return how many updaters exist and have made an update."""
        return len(self._updating)

    def wake(self, tracked: Tracked, *, expects_gradients: bool = False) -> None:
        tracked.awake_until = self._passes + (_PASSES_TO_WAIT if expects_gradients else _IDLE_PASSES)
        self.awake[tracked.number] = tracked

    def keep_awake(self, tracked: Tracked) -> None:
        """Wake an updater, without cutting short its wait for a backward pass."""
        if tracked.awake_until < self._passes + _IDLE_PASSES or tracked.number not in self.awake:
            self.wake(tracked)

    def put_to_sleep(self, tracked: Tracked) -> None:
        self.awake.pop(tracked.number, None)

    def let_idle_ones_sleep(self) -> None:
        """Call it after each examined backward pass. A search that keeps its old optimizers then pays nothing."""
        self._passes += 1
        if len(self.awake) > _ALWAYS_AWAKE:
            awake = self.awake.items()
            self.awake = {key: tracked for key, tracked in awake if tracked.awake_until >= self._passes}


def _spread(held: list[HeldParameter]) -> list[HeldParameter]:
    places = {round(step * (len(held) - 1) / (_FOLLOWED - 1)) for step in range(_FOLLOWED)} if held else ()
    return [held[place] for place in sorted(places)]
