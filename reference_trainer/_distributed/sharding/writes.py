"""Keeps what a step writes to a gathered parameter, such as a clamp or a moving average. FSDP would throw it away."""

from typing import NamedTuple

import torch
from torch import Tensor

from reference_trainer._base.shards import local_part


class Gathered:
    """One parameter, in both its forms. This rank's `shard` is part number `rank` of `ranks` along `dimension`."""

    def __init__(self, whole: Tensor, shard: Tensor, dimension: int, rank: int, ranks: int) -> None:
        self._whole = whole
        self._shard = shard
        self._memory = whole.data
        self._dimension = dimension
        size = local_part(whole).size(dimension)
        self._start = min(-(-size // ranks) * rank, size)
        self._before: _Before | None = None
        self._is_written_to = False

    def note(self, *, compares_values: bool) -> None:
        """Call this when it has been gathered. Only its values show a write through `.data`, and they cost a copy."""
        values = self._own_part().clone() if compares_values or self._is_written_to else None
        self._before = _Before(self._whole._version, self._whole.data_ptr(), values)  # noqa: SLF001

    def keep_changes(self) -> None:
        """Call this before it is freed."""
        before = self._before
        if before is None:
            return
        self._before = None
        is_replaced = self._whole.data_ptr() != before.address
        if before.values is None and not is_replaced and self._whole._version == before.version:  # noqa: SLF001
            return
        part = self._own_part()
        shard = local_part(self._shard)
        earlier = shard.to(part.device, part.dtype) if before.values is None else before.values
        changed = part != earlier  # The shard may be more precise, so the rest of it stays.
        if changed.any():
            self._is_written_to = True
            shard.data.copy_(torch.where(changed.to(shard.device), part.to(shard), shard))
        if is_replaced:
            self._whole.data = self._memory  # Which is what the next gather fills.

    def _own_part(self) -> Tensor:
        length = local_part(self._shard).size(self._dimension)
        return local_part(self._whole).narrow(self._dimension, self._start, length)


class _Before(NamedTuple):
    """What a gathered parameter was like before the step used it."""

    version: int
    address: int
    values: Tensor | None
