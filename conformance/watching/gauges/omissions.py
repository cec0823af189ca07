"""Finds trained parts that belong with a saved state, and are in no file.

Saving one model of several, or an encoder without its head, is usual. A part belongs with the state only if its
optimizer's state is saved, if adapters beside it are, or if the saved model holds it in a plain list or dict.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import torch
from torch import nn

from conformance.watching.bounds import KEPT
from conformance.watching.gauges.ledger import ParameterLedger, size_of
from conformance.watching.gauges.saved import SavedFile, name_of
from conformance.watching.gauges.states import parameters_of
from conformance.watching.measures.parameters import Fate
from conformance.watching.runtime.static import class_name, is_a, parts_of
from conformance.watching.runtime.tensors import MOST_PARTS, is_sharded, learns
from conformance.watching.runtime.torch_private import CHILDREN
from conformance.watching.sensors.models import modules_of, settings_of
from conformance.watching.sensors.updaters import Updaters

_LOOKS = 4
"""So many files are looked at that raise no doubt."""
_MOST_LOOKS = 64


class _Part(NamedTuple):
    """A trained parameter."""

    module: str
    identity: int
    size: int


class Omissions:
    def __init__(self, ledger: ParameterLedger, updaters: Updaters) -> None:
        self._ledger = ledger
        self._updaters = updaters
        self._looks_left = _LOOKS
        self._looks = 0
        self._lacking: dict[int, _Part] = {}
        """By the parameter's id, like the next."""
        self._saved: set[int] = set()
        self._spare_sizes: set[int] = set()
        """Of the saved tensors that have no parameter's name. Any of them may be a parameter under another."""

    def after(self, file: SavedFile, models: list[nn.Module]) -> tuple[str, ...] | None:
        """Return the modules that are lacking once this file is written, or `None` if it was not looked at."""
        if self._looks >= _MOST_LOOKS or not (self._lacking or self._looks_left):
            return None
        self._looks += 1
        self._looks_left = max(0, self._looks_left - 1)
        names = {saved.name[start:] for saved in file.tensors for start in range(len(saved.name))}
        whole_names = {saved.name for saved in file.tensors}
        spare = Counter(size_of(saved.tensor) for saved in file.tensors)
        without_weights = file.optimized - spare
        unsaved: list[_Part] = []
        has_weights = False
        for model in models:
            own = parameters_of(model)
            saved = {
                key: tensor
                for key, tensor in own.items()
                if size_of(tensor) in file.by_size and _is_among(name_of(key), names, whole_names)
            }
            spare -= Counter({id(tensor): size_of(tensor) for tensor in saved.values()}.values())
            self._saved.update(map(id, saved.values()))
            has_weights |= bool(saved)
            trained = list(self._trained(own))
            unsaved += [part for part in trained if part.size in without_weights]
            if _are_adapters(saved, own):
                unsaved += trained
            elif saved:
                unsaved += self._unregistered(model)
        if len(self._spare_sizes) < KEPT:
            self._spare_sizes.update(spare)
        if has_weights:
            self._lacking |= {part.identity: part for part in unsaved}
        self._lacking = {
            key: part
            for key, part in self._lacking.items()
            if key not in self._saved and part.size not in self._spare_sizes
        }
        return tuple(dict.fromkeys(part.module for part in self._lacking.values()))

    def _trained(self, own: dict[str, torch.Tensor]) -> Iterator[_Part]:
        for tensor in own.values():
            entry = self._ledger.entry_of(tensor)
            if entry is not None and entry.account.fate is Fate.TRAINED and not is_sharded(tensor):
                yield _Part(entry.account.module, id(tensor), size_of(tensor))

    def _unregistered(self, model: nn.Module) -> Iterator[_Part]:
        """Yield what an optimizer has of the layers in a model's plain lists and dicts, which `state_dict` misses."""
        for path, module in modules_of(model):
            for key, value in settings_of(module).items():
                held = islice(parts_of(value) or (), MOST_PARTS) if key != CHILDREN else ()
                layers = [part for part in held if is_a(part, nn.Module)]
                for tensor in (tensor for layer in layers for tensor in parameters_of(layer).values()):
                    if self._ledger.entry_of(tensor) is None and learns(tensor) and self._updaters.is_owned(id(tensor)):
                        name = ".".join(filter(None, [class_name(model), path, key]))
                        yield _Part(name, id(tensor), size_of(tensor))


def _is_among(name: tuple[str, ...], endings: set[tuple[str, ...]], whole_names: set[tuple[str, ...]]) -> bool:
    """Return whether a file has this name, with more prefixes or with fewer."""
    return name in endings or any(name[start:] in whole_names for start in range(len(name)))


def _are_adapters(saved: dict[str, torch.Tensor], own: dict[str, torch.Tensor]) -> bool:
    """Return whether just parameters that learn were picked out of layers that are otherwise frozen."""
    if not saved or not all(map(learns, saved.values())):
        return False
    around_frozen = {name_of(key)[:-depth] for key in own if not learns(own[key]) for depth in (1, 2)} - {()}
    return any(name_of(key)[:-depth] in around_frozen for key in saved for depth in (1, 2, 3))
