"""Follows a model whose gradients come from `autograd.grad`, and go to an optimizer that has only copies of it.

No backward pass connects the two, and the copies do change, so no other account shows that the model stands still.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from conformance.watching.gauges.ledger import LedgerEntry, ParameterLedger
from conformance.watching.measures.parameters import ModelOfCopies
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.courier import Courier
from conformance.watching.runtime.static import is_a, parts_of
from conformance.watching.runtime.tensors import copy_some_values, shape_of
from conformance.watching.sensors.updaters import Tracked

_MOST_READ = 16
"""So many of the model's parameters are compared."""


@dataclass
class _Original:
    entries: list[LedgerEntry]
    shapes: Counter[torch.Size | None]
    first_values: list[list[float]] | None = None


class CopyGauge:
    def __init__(self, context: Context, courier: Courier, ledger: ParameterLedger) -> None:
        self.original: _Original | None = None
        """While there is one, call `after_update`."""
        self._context = context
        self._courier = courier
        self._ledger = ledger

    def before_grad(self, inputs: Any) -> None:
        """Take note of the tensors whose gradients are asked for, before the first update."""
        if self._context.position.updates:
            return
        tensors = [tensor for tensor in parts_of(inputs) or () if is_a(tensor, torch.Tensor)]
        entries = []
        for tensor in tensors:
            entry = self._ledger.entry_of(tensor)
            if entry is None or entry.slot.tensor() is not tensor:  # As after `functional_call`, which lends it.
                return
            entries.append(entry)
        if entries:
            self.original = _Original(entries, Counter(map(shape_of, tensors)))

    def after_update(self, tracked: Tracked) -> None:
        """Look at the model after the first update, the second, the fourth and so on."""
        original = self.original
        if original is None or tracked.updates.bit_count() != 1 or not self._context.sampling.may_copy():
            return
        held = [tensor for tensor, _ in tracked.list_parameters(tracked.holder())]
        has_copies = Counter(map(shape_of, held)) == original.shapes and not any(map(self._ledger.entry_of, held))
        if not has_copies:
            self.original = None
            return
        copied = (copy_some_values(entry.slot.tensor()) for entry in original.entries[-_MOST_READ:])
        name = original.entries[0].account.name.partition(".")[0]
        updates = tracked.updates
        when = self._context.position.when(tracked.updater.made_at)

        def deliver(values: list[list[float]]) -> None:
            original.first_values = original.first_values or values
            has_changed = not values or values != original.first_values
            self._context.emit(ModelOfCopies(name, tracked.updater, updates, has_changed, when))

        self._courier.send([values for values in copied if values is not None], deliver)
