"""Batches that carry their identity, and their history, in tensor values."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.data import default_collate

from conformance.ledger import Ledger
from conformance.probes.containers import DataBatch, FrozenBatch, MovableBatch
from conformance.scenario import STAGES
from conformance.trace import BatchId, Kind

# What each column of a batch's identifying tensor, its tag, holds.
_STAGE, _LOADER, _NUMBER, _MADE_AT, _STAMPS = _COLUMNS = range(5)


def make_sample(batch_id: BatchId, made_at: int) -> dict[str, Tensor]:
    """Return a sample that says which it is. `made_at` is the epoch in which its loader was built."""
    return {"id": torch.tensor([STAGES.index(batch_id.stage), batch_id.loader, batch_id.number, made_at, 0])}


def as_tuple(sample: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Return an input and a target, for trainers that unpack their batches. The target means nothing."""
    return sample["id"], torch.zeros(1)


def collate_unevenly(samples: list[Any]) -> Any:
    """Return a batch with as many rows as its number, from 1."""
    (tag,) = tags(default_collate(samples))
    return default_collate(samples * (int(tag[0, _NUMBER]) + 1))


def _is_tag(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype is torch.int64 and value.shape[1:] == (len(_COLUMNS),)


def tags(batch: Any) -> Iterator[Tensor]:
    """Yield the identifying tensors in a batch, however the trainer has wrapped them."""
    if _is_tag(batch):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for member in batch.values() if isinstance(batch, Mapping) else batch:
            yield from tags(member)
    elif isinstance(batch, DataBatch | FrozenBatch | MovableBatch):
        yield batch.id


def identify(batch: Any) -> tuple[BatchId, ...]:
    """Return which batch each part of a batch is."""
    rows = [tag[0].tolist() for tag in tags(batch)]
    return tuple(BatchId(STAGES[row[_STAGE]], row[_LOADER], row[_NUMBER]) for row in rows)


def made_at(batch: Any) -> list[int]:
    """Return the epoch in which the loader of each part of the batch was built."""
    return [int(tag[0, _MADE_AT]) for tag in tags(batch)]


def stamps(batch: Any) -> list[str]:
    """Return the stamps on each part of the batch, oldest first."""
    return [str(int(tag[0, _STAMPS]) or "") for tag in tags(batch)]


def changed(batch: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Return a copy of the batch with `change` applied to each identifying tensor."""
    if _is_tag(batch):
        return change(batch)
    if isinstance(batch, Mapping):
        return {key: changed(member, change) for key, member in batch.items()}
    if isinstance(batch, list | tuple):
        return type(batch)(changed(member, change) for member in batch)
    return batch


def stamped(batch: Any, digit: int) -> Any:
    """Return a stamped copy. The original is unchanged, so a trainer that drops a hook's result loses the stamp."""

    def stamp(tag: Tensor) -> Tensor:
        copy = tag.clone()
        # The stamps are the digits of one number, of which the oldest go before it can overflow.
        copy[0, _STAMPS] = copy[0, _STAMPS] % 10**12 * 10 + digit
        return copy

    return changed(batch, stamp)


class MoveWatcher(TorchFunctionMode):
    """Writes each `.to()` of a batch to the ledger."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self._ledger = ledger

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.to and _is_tag(args[0]):
            self._ledger.add(Kind.MOVE, batches=identify(args[0]))
        return func(*args, **(kwargs or {}))
