"""What loaders, datasets and samplers shuffle with, and keep from one pass to the next."""

from collections.abc import Callable, Container, Iterator
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from reference_trainer._base import randomness
from reference_trainer._data.combined import is_stateful
from reference_trainer._resume.fingerprint import fingerprint
from reference_trainer._resume.streaming_libraries import parts_of

_COUNTERS = ("epoch", "current_epoch", "seed")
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
    """The generators and epoch counters that datasets and samplers keep as attributes, and shuffle with."""

    def __init__(self, members: list[Any], taken: Container[int] = ()) -> None:
        """`taken` are the ids of the parts that another loader looks after."""
        found = (part for index, member in enumerate(members) for part in parts_of(member, str(index)))
        self.parts = {id(part): (path, part) for path, part in found if id(part) not in taken}
        self._parts = [each for each in self.parts.values() if not _is_torchs(each[1])]

    def capture(self) -> dict[str, dict[str, Any]]:
        return {path: state for path, part in self._parts if (state := _attributes(part))}

    def restore(self, saved: dict[str, dict[str, Any]]) -> None:
        for path, part in self._parts:
            for name, state in saved.get(path, {}).items():
                if name == "set_epoch":
                    part.set_epoch(state)
                elif isinstance(state, int):
                    setattr(part, name, state)
                else:
                    randomness.restore_generator(vars(part).get(name), state)


def _is_torchs(part: Any) -> bool:
    return type(part).__module__.startswith(("torch.", "torchdata.", "builtins"))


def _attributes(part: Any) -> dict[str, Any]:
    is_told_the_epoch = hasattr(part, "set_epoch")
    state = {}
    if is_told_the_epoch and isinstance(part, Dataset) and type(epoch := getattr(part, "epoch", None)) is int:
        state["set_epoch"] = epoch  # By a hook, which does not run again. The trainer itself tells samplers.
    if is_stateful(part):
        return state
    for name, value in getattr(part, "__dict__", {}).items():
        if type(value) is int and name.lstrip("_") in _COUNTERS and not is_told_the_epoch:
            state[name] = value
        elif (generator := randomness.capture_generator(value)) is not None:
            state[name] = generator
    return state


def has_hidden_state(loader: DataLoader[Any], rewind: Callable[[], None]) -> bool:
    """Whether a sampler of the user's gives two orders from one state. `rewind` goes back to what a checkpoint has."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if isinstance(sampler, Iterator) or all(_is_known(each) for each in _samplers(sampler)):
        return False
    orders = []
    for _ in range(2):
        orders.append(fingerprint(list(islice(sampler, _PROBED_BATCHES))))
        rewind()
    return orders[0] != orders[1]


def _samplers(sampler: Any) -> list[Any]:
    inner = getattr(sampler, "sampler", None)
    return [sampler, *([] if inner is None else _samplers(inner))]


def _is_known(sampler: Any) -> bool:
    return _is_torchs(sampler) or type(sampler).__module__.startswith("reference_trainer.")
