"""Transfers the next batch on a second stream while the current one is in use."""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

import torch

from reference_trainer._base.batches import map_members
from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._data.fetcher import DataFetcher, Transfer

if TYPE_CHECKING:
    from reference_trainer.profilers import Profiler


def check_overlap(overlap: Any, device: torch.device, prefetch_batches: int | None) -> bool:
    """`Trainer(overlap_transfer=...)`, if it can work."""
    if not isinstance(overlap, bool):
        fix = "`True` or `False`"
    elif overlap and device.type not in ("cuda", "cpu"):
        fix = f"it on CUDA: {device.type} has no side streams"
    elif overlap and prefetch_batches == 0:
        fix = "either it or `prefetch_batches=0`: overlapping needs the next batch in hand"
    else:
        return overlap
    raise MisconfigurationException(f"`Trainer(overlap_transfer={overlap!r:.100})` is not valid. Use {fix}.")


class SideStreamFetcher(DataFetcher):
    """Hands out batches as they came, and has the one after each under way by the time that it is transferred.

    Batches that are only passed over, as on resuming, are therefore never transferred. On the CPU, torch's streams
    do nothing: the hooks run in the same order, and nothing overlaps.
    """

    def __init__(self, prefetch_batches: int, device: torch.device, profiler: Profiler) -> None:
        super().__init__(max(prefetch_batches, 1))
        self._device = device
        self._streams = getattr(torch, device.type)
        self._side = _side_stream(device)
        self._under_way: list[Any] = []
        self._join = profiler.timed("[Trainer].wait_for_transfer", self._wait_for_side)

    def _transferring(self, transfer: Transfer) -> Transfer:
        def overlapped(batch: Any, dataloader_idx: int) -> Any:
            if not self._under_way:
                self._launch(transfer, batch, dataloader_idx)
            moved = self._under_way.pop()
            self._join()
            _record_use(moved, self._streams.current_stream(self._device))
            if self._in_hand:
                self._launch(transfer, self._in_hand[0], dataloader_idx)
            return moved

        return overlapped

    def _launch(self, transfer: Transfer, batch: Any, dataloader_idx: int) -> None:
        # The hooks may read what earlier steps wrote. Waiting also keeps memory that those steps still read from
        # being reused here, even inside objects that `_record_use` cannot see into. The coming step is not held up.
        self._side.wait_stream(self._streams.current_stream(self._device))
        _record_use(batch, self._side)
        with self._streams.stream(self._side):
            self._under_way.append(transfer(batch, dataloader_idx))

    def _wait_for_side(self) -> None:
        self._streams.current_stream(self._device).wait_stream(self._side)

    def _release(self) -> None:
        # After an early end, the side stream may still be using the batch or the module's buffers.
        if self._iterator is not None:
            with suppress(RuntimeError):  # A device that has failed would only say so again.
                self._wait_for_side()
        self._under_way.clear()
        super()._release()


@cache
def _side_stream(device: torch.device) -> Any:
    """One for each device, because the allocator keeps a separate pool of memory for every stream."""
    return torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()


def _record_use(batch: Any, stream: Any) -> Any:
    """Tell the allocator not to reuse the batch's memory until `stream` is done with it."""
    if isinstance(batch, torch.Tensor):
        if batch.is_cuda and batch.layout is torch.strided and not batch.is_nested:
            batch.record_stream(stream)
    else:
        map_members(batch, _record_use, stream)
    return batch
