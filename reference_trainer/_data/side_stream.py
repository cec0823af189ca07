"""Transfers the next batch on a second stream while the current one is in use."""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from typing import Any

import torch

from reference_trainer._base.batches import map_members
from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._data.loader_pass import LoaderPass, PullObserver
from reference_trainer._data.transfer import BatchTransfer
from reference_trainer.profilers import Profiler


def check_overlap(overlap: Any, device: torch.device, prefetch_batches: int | None) -> bool:
    """Return the value of `Trainer(overlap_transfer=...)`, or refuse it if it cannot work."""
    if not isinstance(overlap, bool):
        fix = "`True` or `False`"
    elif overlap and device.type not in ("cuda", "cpu"):
        fix = f"it on CUDA: {device.type} has no side streams"
    elif overlap and prefetch_batches == 0:
        fix = "either it or `prefetch_batches=0`: overlapping needs a lookahead"
    else:
        return overlap
    raise MisconfigurationException(f"`Trainer(overlap_transfer={overlap!r:.100})` is not valid. Use {fix}.")


class OverlappedTransfer:
    """Transfers one batch ahead: by the time that `run` returns a batch, the next is under way.

    Batches that are only passed over, as on resuming, are never transferred. On the CPU, torch's streams do nothing:
    the hooks run in the same order, and nothing overlaps.
    """

    def __init__(
        self, batches: LoaderPass, transfer: BatchTransfer, profiler: Profiler, observer: PullObserver
    ) -> None:
        self._observer = observer
        self._batches = batches
        self._transfer = transfer
        self._device = transfer.device
        self._streams = getattr(torch, self._device.type)
        self._side = _side_stream(self._device)
        self._under_way: list[Any] = []
        self._join = profiler.timed("[Trainer].wait_for_transfer", self._wait_for_side)

    def run(self, batch: Any, dataloader_idx: int) -> Any:
        if not self._under_way:
            with self._observer.transferring_first():
                self._launch(batch, dataloader_idx)
        moved = self._under_way.pop()
        self._join()
        _record_use(moved, self._streams.current_stream(self._device))
        if self._transfer.calls_hooks:
            self._observer.before_transfer_ahead(has_batch=bool(self._batches.waiting))
        if self._batches.waiting:
            self._launch(self._batches.waiting[0], dataloader_idx)
        return moved

    def _launch(self, batch: Any, dataloader_idx: int) -> None:
        # The hooks may read what earlier steps wrote. Waiting also keeps memory that those steps still read from
        # being reused here, even inside objects that `_record_use` cannot see into. The coming step is not held up.
        self._side.wait_stream(self._streams.current_stream(self._device))
        _record_use(batch, self._side)
        with self._streams.stream(self._side):
            self._under_way.append(self._transfer.run(batch, dataloader_idx))

    def _wait_for_side(self) -> None:
        self._streams.current_stream(self._device).wait_stream(self._side)

    def close(self) -> None:
        # After an early end, the side stream may still be using the batch or the module's buffers.
        if self._batches.iterator is not None:
            with suppress(RuntimeError):  # A device that has failed would only say so again.
                self._wait_for_side()
        self._under_way.clear()
        self._batches.close()


@cache
def _side_stream(device: torch.device) -> Any:
    """Return the device's one side stream. The allocator keeps a separate pool of memory for every stream."""
    return torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()


def _record_use(batch: Any, stream: Any) -> Any:
    """Tell the allocator not to reuse the batch's memory until `stream` is done with it."""
    if isinstance(batch, torch.Tensor):
        if batch.is_cuda and batch.layout is torch.strided and not batch.is_nested:
            batch.record_stream(stream)
    else:
        map_members(batch, _record_use, stream)
    return batch
