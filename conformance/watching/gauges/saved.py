"""Lists the tensors in what is about to be saved, without running any code of its own."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import nn

from conformance.watching.gauges.ledger import size_of
from conformance.watching.gauges.states import parameters_of
from conformance.watching.runtime.static import attributes_of, is_a, parts_of
from conformance.watching.words import unwrapped_name

Name = tuple[str, ...]
_DEEPEST = 5
_MOST_ITEMS = 16_384
_MOMENTS = ("exp_avg", "momentum_buffer", "square_avg")
"""What optimizers keep in the shape of each parameter."""


class SavedTensor(NamedTuple):
    name: Name
    tensor: torch.Tensor
    under: str
    """The keys that lead to its table."""
    table: Any


@dataclass
class SavedFile:
    """It holds the program's tensors, so it must not outlast the call that saves them."""

    tensors: list[SavedTensor] = field(default_factory=list)
    optimized: Counter[int] = field(default_factory=Counter)
    """By their sizes, the parameters for which an optimizer's state is saved."""
    by_size: defaultdict[int, list[SavedTensor]] = field(default_factory=lambda: defaultdict(list))
    items_left: int = _MOST_ITEMS

    def like(self, name: Name, parameter: torch.Tensor) -> list[SavedTensor]:
        """Return the tensors of a parameter's size and name. Either name may have a prefix that the other lacks."""
        alike = self.by_size.get(size_of(parameter), ())
        return [saved for saved in alike if saved.name and saved.name[-len(name) :] == name[-len(saved.name) :]]


def name_of(key: str) -> Name:
    """Return the parts of a parameter's name. PEFT saves its adapter's without the adapter's own."""
    return tuple(word for word in unwrapped_name(key) if word != "default")


def read_saved(contents: Any) -> SavedFile:
    file = SavedFile()
    _read(file, contents, "", _DEEPEST)
    return file


def _read(file: SavedFile, value: Any, under: str, depth: int) -> None:
    if is_a(value, nn.Module):
        value = parameters_of(value)
    if is_a(value, dict) and dict.__contains__(value, "param_groups"):
        _read_optimizer(file, value)
        return
    items = dict.items(value) if is_a(value, dict) else (("", part) for part in parts_of(value) or ())
    for key, part in islice(items, max(0, file.items_left)):
        file.items_left -= 1
        text = key if type(key) is str else ""
        if is_a(part, torch.Tensor):
            saved = SavedTensor(name_of(text) if text else (), part, under, value)
            file.tensors.append(saved)
            file.by_size[size_of(part)].append(saved)
        elif is_a(part, torch.optim.Optimizer):
            _read_optimizer(file, attributes_of(part))
        elif depth:
            _read(file, part, f"{under} {text}", depth - 1)


def _read_optimizer(file: SavedFile, saved: dict[str, Any]) -> None:
    for state in parts_of(dict.get(saved, "state")) or ():
        moments = [dict.get(state, name) for name in _MOMENTS] if is_a(state, dict) else []
        tensors: list[Any] = [moment for moment in moments if is_a(moment, torch.Tensor)]
        file.optimized.update(map(size_of, tensors[:1]))
