"""Writes checkpoints on another thread, while training goes on."""

import copy
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from reference_trainer._base import paths
from reference_trainer._base.batches import map_members
from reference_trainer._base.paths import PathLike
from reference_trainer._checkpoint_io.folders import is_checkpoint, saved_at
from reference_trainer._checkpoint_io.plugins import CheckpointIO, TorchCheckpointIO

_MOST_COPIES = 2
"""A ranked file and `last.ckpt` come together. Any more would only pile up in memory behind a slow disk."""


class _Job(NamedTuple):
    path: str
    is_save: bool
    done: Future[None]


class AsyncCheckpointIO(CheckpointIO):
    """Saving takes only as long as copying the checkpoint to host memory. `checkpoint_io` then writes it.

    Writes and removals happen in order, and none follows one that has failed. The failure is raised by the next call.
    """

    def __init__(self, checkpoint_io: CheckpointIO | None = None) -> None:
        self.checkpoint_io = checkpoint_io or TorchCheckpointIO()
        self._thread: ThreadPoolExecutor | None = None
        self._jobs: deque[_Job] = deque()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None) -> None:
        save = self.checkpoint_io.save_checkpoint
        self.save_later(path, lambda: partial(save, copy_to_host(checkpoint), path, storage_options=storage_options))

    def save_later(self, path: PathLike, prepare: Callable[[], Callable[[], None]]) -> None:
        """Call `prepare` once there is room for another copy, and have the thread run what it returns."""
        while sum(job.is_save for job in self._jobs) >= _MOST_COPIES or (self._jobs and self._jobs[0].done.done()):
            self._finish_oldest()
        self._submit(prepare(), path, is_save=True)

    def load_checkpoint(
        self, path: PathLike, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        self.wait()
        return self.checkpoint_io.load_checkpoint(path, map_location=map_location, weights_only=weights_only)

    def remove_checkpoint(self, path: PathLike) -> None:
        self._submit(partial(self.checkpoint_io.remove_checkpoint, path), path, is_save=False)

    def teardown(self) -> None:
        try:
            self.wait()
        finally:
            self.checkpoint_io.teardown()

    def wait(self) -> None:
        """Until every file is safe."""
        while self._jobs:
            self._finish_oldest()
        if self._thread is not None:
            self._thread.shutdown()
            self._thread = None

    def will_exist(self, path: str) -> bool | None:
        """Once the writes and removals so far are done; `None` if none of them is about this path."""
        return next((job.is_save for job in reversed(self._jobs) if job.path == path), None)

    def _submit(self, work: Callable[[], None], path: PathLike, *, is_save: bool) -> None:
        earlier = self._jobs[-1].done if self._jobs else None

        def unless_one_has_failed() -> None:
            if earlier is not None:
                earlier.result()
            work()

        self._thread = self._thread or ThreadPoolExecutor(1, "checkpoint-writer")
        self._jobs.append(_Job(str(path), is_save, self._thread.submit(unless_one_has_failed)))

    def _finish_oldest(self) -> None:
        if (failure := self._jobs[0].done.exception()) is not None:
            self._jobs[-1].done.exception()  # The later ones end with the same error.
            self._jobs.clear()
            raise failure
        self._jobs.popleft()


def finish_writes(storage: CheckpointIO) -> None:
    if isinstance(storage, AsyncCheckpointIO):
        storage.wait()


def stamp_of_saved(storage: CheckpointIO, path: paths.Location) -> float | None:
    """Return something that changes if anyone else touches a file that was saved. Nobody can while it is written."""
    if isinstance(storage, AsyncCheckpointIO) or not is_checkpoint(path):
        return None
    return saved_at(path)


def copy_to_host(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return a copy that training cannot change. Tensors go straight to the host, and tied weights stay one tensor."""
    copies: dict[int, Any] = {}
    by_memory: dict[Any, Tensor] = {}

    def note(value: Any) -> Any:
        if type(value) is not Tensor or value.is_sparse or value.is_meta:
            return map_members(value, note)
        key = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride())
        if key not in by_memory:
            by_memory[key] = value.detach().to("cpu", copy=True)
        copies[id(value)] = by_memory[key]
        return value

    note(checkpoint)
    return copy.deepcopy(checkpoint, copies)
