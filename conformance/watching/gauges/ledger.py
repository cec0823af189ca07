"""Keeps an account for each parameter of the models that have run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple
from weakref import ref

import torch
from torch import nn
from torch.nn.parameter import UninitializedParameter

from conformance.watching.bounds import forget_oldest
from conformance.watching.measures.parameters import Account
from conformance.watching.runtime.static import is_a
from conformance.watching.runtime.tensors import shape_of
from conformance.watching.sensors.models import Named, Slot

_MOST_MODELS = 256
_MOST_LISTED = 8
"""How many of the models that were trained last are in the report's table."""


@dataclass(eq=False)
class _Model:
    model: Callable[[], nn.Module | None]
    identities: int
    """A hash of its parameters' ids."""
    accounts: list[Account]


class LedgerEntry(NamedTuple):
    account: Account
    slot: Slot
    """Its holder is the module that has the parameter."""
    owner: _Model


class ParameterLedger:
    def __init__(self) -> None:
        self._entries: dict[int, LedgerEntry] = {}
        """By the parameter's id."""
        self._after_pruning = 0
        self._models: dict[int, _Model] = {}
        self._trained: dict[_Model, None] = {}

    def note_model(self, model: nn.Module, parameters: list[Named]) -> None:
        identities = hash(tuple(id(named.parameter) for named in parameters))
        known = self._models.get(id(model))
        if known is not None and known.model() is model and known.identities == identities:
            return
        owner = self._models[id(model)] = _Model(ref(model), identities, [])
        forget_oldest(self._models, _MOST_MODELS)
        by_id = {id(named.parameter): named for named in reversed(parameters)}  # A tied one has its first name.
        for named in reversed(by_id.values()):
            owner.accounts.append(self._enter(named, owner, len(by_id)))
        if known in self._trained and known.model() is model:
            del self._trained[known]
            self._trained[owner] = None
        if len(self._entries) > 2 * self._after_pruning:
            self._entries = {key: entry for key, entry in self._entries.items() if entry.slot.holder() is not None}
            self._after_pruning = len(self._entries)

    def _enter(self, named: Named, owner: _Model, count: int) -> Account:
        entry = self._entries.get(id(named.parameter))
        if entry is None or entry.slot.holder() is None:
            account = Account(named.name, size_of(named.parameter))
        elif len(entry.owner.accounts) > count:
            return entry.account  # The outermost model gives the name.
        else:
            account = entry.account
            account.name = named.name
        self._entries[id(named.parameter)] = LedgerEntry(account, named.slot, owner)
        return account

    def entry_of(self, tensor: torch.Tensor) -> LedgerEntry | None:
        entry = self._entries.get(id(tensor))
        return entry if entry is not None and entry.slot.holder() is not None else None

    def module_of(self, tensor: torch.Tensor) -> str:
        """Return the name of the module that has a parameter, or an empty text."""
        entry = self.entry_of(tensor)
        return "" if entry is None else entry.account.module

    def note_trained(self, entry: LedgerEntry) -> None:
        """List a model, in place of the dropped ones that it succeeds, as the copy for each task or fold does."""
        if entry.owner not in self._trained:
            for other in list(self._trained):
                if other.model() is None and _names_of(other) == _names_of(entry.owner):
                    del self._trained[other]
            self._trained[entry.owner] = None
            forget_oldest(self._trained, _MOST_LISTED)

    def of_trained_models(self) -> list[Account]:
        """Return the accounts of the models that an updater has any parameter of."""
        return list({account: None for model in list(self._trained) for account in model.accounts})


def _names_of(model: _Model) -> list[tuple[str, int]]:
    return [(account.name, account.size) for account in model.accounts]


def size_of(tensor: torch.Tensor) -> int:
    shape = None if is_a(tensor, UninitializedParameter) else shape_of(tensor)
    return 0 if shape is None else shape.numel()
