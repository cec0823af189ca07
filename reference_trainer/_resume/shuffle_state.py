"""What loaders, datasets and samplers shuffle with, and keep from one pass to the next."""

import operator
from collections.abc import Callable, Container, Iterator
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from reference_trainer._base import randomness
from reference_trainer._data.combined import is_stateful
from reference_trainer._resume.fingerprint import fingerprint
from reference_trainer._resume.loader_parts import is_streaming, is_torchs, parts_of, users_samplers

_COUNTERS = ("epoch", "current_epoch", "seed")
_LONGEST_LIST = 100_000
_PROBED_BATCHES = 64


def own_generators(members: list[Any]) -> list[torch.Generator]:
    """Those given as `generator=` to the loaders or their samplers."""
    found = []
    for loader in members:
        batch_sampler = getattr(loader, "batch_sampler", None)
        holders = (loader, getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None))
        found += [getattr(holder, "generator", None) for holder in holders]
    return list({id(each): each for each in found if isinstance(each, torch.Generator)}.values())


class ShuffleState:
    """The generators, epoch counters and lists shuffled in place that a loader's parts have as attributes."""

    def __init__(self, members: list[Any], taken: Container[int] = ()) -> None:
        """`taken` are the ids of the parts that another loader looks after."""
        found = (part for index, member in enumerate(members) for part in parts_of(member, str(index)))
        parts = {id(part): (path, part) for path, part in found if id(part) not in taken}
        self.part_ids = parts.keys()
        known = {id(None), *map(id, own_generators(members))}
        self._parts = {
            path: _Attributes(part)
            for path, part in parts.values()
            if not is_torchs(part) or id(getattr(part, "generator", None)) not in known
        }

    def capture(self) -> dict[str, dict[str, Any]]:
        return {path: state for path, part in self._parts.items() if (state := part.capture())}

    def restore(self, saved: dict[str, dict[str, Any]]) -> None:
        for path, part in self._parts.items():
            part.restore(saved.get(path, {}))


class _Attributes:
    """Counters and lists are saved only once they have changed, so that a resumed program can set them otherwise."""

    def __init__(self, part: Any) -> None:
        self._part = part
        attributes = {} if is_stateful(part) else getattr(part, "__dict__", {})
        self._counters = {
            name: value
            for name, value in attributes.items()
            if type(value) is int and not hasattr(part, "set_epoch")
            if isinstance(part, Sampler) or name.lstrip("_") in _COUNTERS
        }
        self._lists = {
            name: (value, list(value))
            for name, value in attributes.items()
            if type(value) is list and len(value) <= _LONGEST_LIST and is_streaming(part)
        }
        self._restored: set[str] = set()

    def capture(self) -> dict[str, Any]:
        part = self._part
        state = {name: saved for name, each in self._holdings() if (saved := randomness.capture_generator(each))}
        if isinstance(part, Dataset) and hasattr(part, "set_epoch") and type(getattr(part, "epoch", None)) is int:
            state["set_epoch"] = part.epoch  # type: ignore[attr-defined]  # By a hook that does not run again.
        state |= {name: now for name, first in self._counters.items() if (now := getattr(part, name)) != first}
        for name, (items, first) in self._lists.items():
            if len(items) == len(first) and not all(map(operator.is_, items, first)):
                places = {id(item): place for place, item in enumerate(first)}
                if all(id(item) in places for item in items):
                    state[name] = [places[id(item)] for item in items]
        return state

    def restore(self, state: dict[str, Any]) -> None:
        for name, each in self._holdings():
            if name in state:
                randomness.restore_generator(each, state[name])
        if "set_epoch" in state:
            self._part.set_epoch(state["set_epoch"])
        self._restored |= state.keys()
        for name in self._counters.keys() & self._restored:
            setattr(self._part, name, state.get(name, self._counters[name]))
        for name in self._lists.keys() & self._restored:
            items, first = self._lists[name]
            if len(order := state.get(name, range(len(first)))) == len(first):
                items[:] = [first[place] for place in order]

    def _holdings(self) -> Iterator[tuple[str, Any]]:
        """Its attributes, and the keyword arguments that a pipeline stage keeps."""
        for name, value in () if is_stateful(self._part) else getattr(self._part, "__dict__", {}).items():
            yield name, value
            if type(value) is dict and name in ("kw", "kwargs", "keywords"):
                yield from ((f"{name}.{key}", each) for key, each in value.items())


def has_hidden_state(loader: DataLoader[Any], rewind: Callable[[], None]) -> bool:
    """Whether a sampler of the user's gives two orders from one state. `rewind` goes back to what a checkpoint has."""
    sampler, own = loader.sampler if loader.batch_sampler is None else loader.batch_sampler, users_samplers(loader)
    if not own or any(isinstance(each, Iterator) or is_stateful(each) for each in own):
        return False
    orders = []
    for _ in range(2):
        orders.append(fingerprint(list(islice(sampler, _PROBED_BATCHES))))
        rewind()
    return orders[0] != orders[1]
