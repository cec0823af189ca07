"""What loaders, datasets, samplers and transforms shuffle and augment with, and keep from one pass to the next."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from reference_trainer._base import randomness
from reference_trainer._data.combined import is_stateful
from reference_trainer._resume.arrays import Allowance
from reference_trainer._resume.attribute_use import is_from_library
from reference_trainer._resume.fingerprint import fingerprint
from reference_trainer._resume.loader_parts import parts_of, users_samplers
from reference_trainer._resume.part_state import PartState, State
from reference_trainer._resume.reachable import Found, Loose, reachable_from
from reference_trainer._resume.streaming_libraries import keeps_only_state_of_parts

_PROBED_BATCHES = 64

Followed = dict[int, PartState]
"""By the id of the object. A dataset that outlasts its loader goes on being followed from where it was first seen."""


def own_generators(members: list[Any]) -> list[torch.Generator]:
    """Return the generators that were given as `generator=` to the loaders or their samplers, each once."""
    found = {}
    for loader in members:
        batch_sampler = getattr(loader, "batch_sampler", None)
        holders = (loader, getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None))
        for holder in holders:
            generator = getattr(holder, "generator", None)
            if generator is not None and isinstance(generator, torch.Generator):  # That class's check is slow.
                found[id(generator)] = generator
    return list(found.values())


class ShuffleState:
    """The state of everything that some loaders reach, each piece under the path that leads to it.

    Args:
        members: The loaders, or any other pieces of a pipeline, each under the name that begins its paths.
        earlier: What is being followed already.
        taken: The ids of the objects that another loader looks after.
        known_generators: The ids of the generators that are saved apart from this.
        loaders_keep_state: Whether the checkpoint has the `state_dict` of each member that has one.
    """

    def __init__(
        self,
        members: dict[str, Any],
        earlier: Followed,
        taken: set[int],
        known_generators: set[int],
        *,
        loaders_keep_state: bool = False,
    ) -> None:
        self.followed: Followed = {}
        self._parts: dict[str, PartState] = {}
        self._earlier = earlier
        self._allowance = Allowance()
        self._in_checkpoint = {name for name, member in members.items() if loaders_keep_state and _has_state(member)}
        """The loaders whose `state_dict` the checkpoint has."""
        self._covered: tuple[str, ...] = ()
        """The beginnings of the paths below a part whose `state_dict` keeps the position of what is inside it."""
        self._known_generators = known_generators
        seen = taken | known_generators
        parts = []
        for path, part in (found for name, member in members.items() for found in parts_of(member, name)):
            if id(part) not in seen:
                seen.add(id(part))
                parts.append((path, part))
                self._add(Found(path, part, is_part=hasattr(part, "__dict__") and not randomness.is_generator(part)))
        held = {id(value) for state in self._parts.values() for value in state.generators()}
        for found in reachable_from([(path, part) for path, part in parts if not _is_closed(part)], seen):
            if id(found.value) not in held:
                self._add(found)
                held.update(map(id, self._parts[found.path].generators() if found.path in self._parts else ()))

    def _add(self, found: Found) -> None:
        """Follow one object, if it has any state to follow."""
        path, value, is_part = found
        state = self._earlier.get(id(value)) or _state_of_part(
            path, value if is_part else Loose(value), self._allowance
        )
        is_in_checkpoint = path.partition(".")[0] in self._in_checkpoint
        state.is_closed = _is_closed(value) or (is_in_checkpoint and _has_state(value))
        state.is_in_loader_state = state.orders_samples and (
            path.startswith(self._covered) or (is_in_checkpoint and state.is_sampler)
        )
        state.has_own_state = "." not in path and _has_state(value)
        if is_in_checkpoint and _has_state(value) and not keeps_only_state_of_parts(value):
            self._covered += (f"{path}.",)
        if not state.has_nothing_to_follow(self._known_generators):
            self._parts[path] = self.followed[id(value)] = state

    def capture(self, *, with_orders: bool = True) -> dict[str, State]:
        """Return each piece's state. Orders cost more to look at, and a replay brings them along by itself."""
        return {path: state for path, part in self._parts.items() if (state := part.capture(with_orders=with_orders))}

    def restore(self, saved: dict[str, State], *, with_orders: bool = True) -> None:
        for path, part in self._parts.items():
            part.restore(saved.get(path, {}), with_orders=with_orders)

    def shuffles_outside_state(self, index: int) -> bool:
        """Whether a stream or a sampler of that loader has a generator, which loading its state would draw from."""
        parts = (part for path, part in self._parts.items() if path.startswith(f"{index}."))
        return any(part.orders_samples and part.generators() for part in parts)

    def holds_iterator(self, index: int) -> bool:
        return any(part.holds_iterator() for path, part in self._parts.items() if f"{path}.".startswith(f"{index}."))


def _state_of_part(path: str, part: Any, allowance: Allowance) -> PartState:
    if type(part) is Loose:
        return PartState(part, allowance)
    is_sampler = isinstance(part, Sampler) or path.endswith((".sampler", ".batch_sampler"))
    is_plain_iterable = hasattr(type(part), "__iter__") and not isinstance(part, Dataset | nn.Module)
    return PartState(
        part, allowance, is_sampler=is_sampler, is_stream=isinstance(part, IterableDataset) or is_plain_iterable
    )


def _has_state(part: Any) -> bool:
    """Whether it has `state_dict` and `load_state_dict`, and is no torch module.

    Ask its class, since a configuration's `__getattr__` may answer to any name, or raise anything.
    """
    return is_stateful(type(part)) and not issubclass(type(part), nn.Module)


def _is_closed(part: Any) -> bool:
    """Whether it is a library's stream, whose insides only its own `state_dict` can describe."""
    return _has_state(part) and is_from_library(type(part)) and not isinstance(part, DataLoader)


def has_hidden_state(loader: DataLoader[Any], rewind: Callable[[], None]) -> bool:
    """Whether a sampler of the user's gives two orders from one state. `rewind` goes back to what a checkpoint has."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    own = users_samplers(loader)
    if not own or any(isinstance(candidate, Iterator) or is_stateful(candidate) for candidate in own):
        return False
    orders = []
    for _ in range(2):
        orders.append(fingerprint(list(islice(sampler, _PROBED_BATCHES))))
        rewind()
    return orders[0] != orders[1]
