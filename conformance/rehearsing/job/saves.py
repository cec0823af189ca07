"""Sees a job write and read checkpoints, by whatever means."""

import mmap
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from threading import RLock
from typing import Any, Protocol

import torch
from torch import nn

from conformance.rehearsing.files import is_checkpoint_format
from conformance.rehearsing.messages import Folder, Message, Read, SaveDue, Saving, State, Wrote
from conformance.watching.recording.digests import local_part
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.guard import Arguments, Keywords
from conformance.watching.runtime.patching import argument
from conformance.watching.runtime.places import here, programs_frames
from conformance.watching.runtime.static import attributes_of, is_a, parts_of
from conformance.watching.runtime.torch_private import WRITERS
from conformance.watching.startup.imports import AfterImport

_NO_CHECKPOINTS = (".py", ".pyc", ".so", ".json", ".txt", ".jpg", ".jpeg", ".png", ".yaml", ".lock", ".arrow", ".whl")
_FOLDER_EVENTS = ("os.mkdir", "os.listdir", "os.scandir")
_EVENTS = frozenset(("open", "os.rename", "os.symlink", "os.link", *_FOLDER_EVENTS))
_MOST_FILES = 512
_MOST_OBJECTS = 20_000
_SOUGHT_VALUES = 16
_FLUSHES_WAITED = 8
"""For a file that was still empty, as one that another thread is writing."""


class Reporter(Protocol):
    """What `Saves` needs of the agent."""

    is_aside: bool

    def send(self, message: Message) -> None: ...

    def trained(self) -> list[torch.Tensor]:
        """Return the parameters that are trained, once training has begun."""

    def describe_save(self) -> State: ...

    def note_saving(self) -> None:
        """Take note that tensors are being saved. It is called for each file, and `describe_save` for the first."""

    def outdate_feed(self) -> None: ...


class Saves:
    """Tells the command when trained weights are saved, which files that wrote, and which checkpoints are read."""

    def __init__(self, context: Context, job: Reporter, shared_folder: str) -> None:
        self._context = context
        self._job = job
        self._shared_folder = shared_folder
        self._lock = RLock()
        self._is_looking = False
        self._written: dict[str, int] = {}
        """For each file, how many more flushes wait for its contents."""
        self._read: set[str] = set()
        self._latest_read: Read | None = None
        self._is_announced = False
        self._has_optimizer = False
        self._had_optimizer_when_announced = False
        self._pickled_values = 0

    def attach(self) -> None:
        patcher = self._context.patcher
        for name in WRITERS:
            patcher.wrap(torch.serialization, name, self._before_torch_save, on_any_thread=True)
        patcher.wrap(torch.serialization, "_open_zipfile_writer", self._before_native_write, on_any_thread=True)
        patcher.wrap(torch.optim.Optimizer, "state_dict", self._note_optimizer, on_any_thread=True)
        for owner in (nn.Module, torch.optim.Optimizer):
            patcher.wrap(owner, "load_state_dict", self._before_load)
        libraries: dict[str, Callable[[Any], None]] = {
            "safetensors.torch": self._attach_safetensors,
            "torch.distributed.checkpoint.state_dict_saver": self._attach_distributed,
            "pytorch_lightning.callbacks.model_checkpoint": self._attach_lightning,
            "lightning.pytorch.callbacks.model_checkpoint": self._attach_lightning,
        }
        finder = AfterImport(lambda name: libraries[name](sys.modules[name]))
        sys.meta_path.insert(0, finder)
        finder.expect(libraries)
        sys.addaudithook(self._audit)

    def _attach_safetensors(self, module: Any) -> None:
        patcher = self._context.patcher
        patcher.wrap(module, "serialize_file", self._before_safetensors, on_any_thread=True)
        patcher.wrap(module, "safe_open", lambda args, kwargs: self._note_read(argument(args, kwargs, 0, "filename")))

    def _attach_distributed(self, module: Any) -> None:
        if hasattr(module, "_save_state_dict"):
            self._context.patcher.wrap(module, "_save_state_dict", lambda *_: self._announce(), on_any_thread=True)

    def _attach_lightning(self, module: Any) -> None:
        def before_ranking(args: Arguments, _: object) -> None:
            if args[0].save_last:
                self._job.send(SaveDue())

        if hasattr(module.ModelCheckpoint, "_save_topk_checkpoint"):
            self._context.patcher.wrap(module.ModelCheckpoint, "_save_topk_checkpoint", before_ranking)

    def flush(self) -> None:
        """Tell of the files that have been written since the last call."""
        with self._lock:
            if not (self._written or self._is_announced):
                self._has_optimizer = False
                return
            written = self._written
            self._written = {path: left - 1 for path, left in written.items() if left and _is_empty(path)}
            self._is_looking = True
            try:
                checkpoints = [path for path in written if is_checkpoint_format(path)]
                if not self._is_announced and any(map(self._holds_weights, checkpoints)):
                    self._job.note_saving()  # When that was is not known.
                    self._job.send(Saving())
            finally:
                self._is_looking = False
            others = [path for path in written if path not in checkpoints and os.path.isfile(path)]
            self._job.send(Wrote(checkpoints=checkpoints, others=others, has_optimizer=self._has_optimizer))
            self._is_announced = False
            self._has_optimizer = False
            self._pickled_values = 0

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Take note of a file or a folder that Python opens, renames, links or lists."""
        if event not in _EVENTS or self._is_looking or self._is_off():
            return
        try:
            if event == "os.rename":
                self._note_move(*arguments[:2])
            elif event in _FOLDER_EVENTS:
                self._note_folder(arguments[0], was_to_be_made=event == "os.mkdir")
            elif event != "open":
                self._note_write(arguments[1])
            elif arguments[2] & (os.O_WRONLY | os.O_RDWR):
                self._note_write(arguments[0])
            else:
                self._note_read(arguments[0])
        except Exception:
            self._context.guard.fault()

    def _is_off(self) -> bool:
        """Return whether what happens now is not the job's training: the agent's own work, or a loader worker's."""
        is_aside = self._job.is_aside and self._context.guard.is_watched_thread()
        return is_aside or self._context.guard.thread is None or torch.utils.data.get_worker_info() is not None

    def _path_of(self, name: Any) -> str:
        """Return a file's absolute path, or nothing if it cannot be one of the job's own."""
        if not isinstance(name, str | bytes | os.PathLike):
            return ""
        path = os.path.abspath(os.fsdecode(name))
        is_foreign = path.startswith(("/proc/", "/sys/", self._shared_folder)) or "-packages/" in path
        return "" if is_foreign or "__pycache__" in path else path

    def _note_write(self, name: Any) -> None:
        with self._lock:
            if (path := self._path_of(name)) and len(self._written) < _MOST_FILES:
                self._written[path] = _FLUSHES_WAITED
                if self._context.guard.is_watched_thread():
                    self._job.outdate_feed()

    def _note_move(self, source: Any, destination: Any) -> None:
        old = self._path_of(source)
        new = self._path_of(destination)
        with self._lock:
            if old and new:
                for path in list(self._written):
                    if path == old or path.startswith(old + os.sep):
                        self._written[new + path.removeprefix(old)] = self._written.pop(path)

    def _note_folder(self, name: Any, *, was_to_be_made: bool) -> None:
        path = self._path_of(name)
        if path and os.path.isdir(path) and not self._job.trained() and not _is_importing():
            self._job.send(Folder(path=path, was_to_be_made=was_to_be_made))

    def _note_read(self, name: Any) -> None:
        path = self._path_of(name)
        if not path or path.endswith(_NO_CHECKPOINTS) or len(self._read) >= _MOST_FILES:
            return
        with self._lock:
            self._is_looking = True
            try:
                is_checkpoint = is_checkpoint_format(path)
            finally:
                self._is_looking = False
        if is_checkpoint:
            self._latest_read = Read(path=path, target=os.path.realpath(path), place=here())
            if path not in self._read:
                self._read.add(path)
                self._job.send(self._latest_read)

    def _before_load(self, *_: object) -> None:
        if self._job.is_aside:
            return
        self._job.outdate_feed()
        if self._latest_read is not None:
            self._job.send(self._latest_read.model_copy(update={"is_loaded": True}))
            self._latest_read = None

    def _note_optimizer(self, *_: object) -> None:
        self._has_optimizer = True

    def _before_native_write(self, args: Arguments, _: object) -> None:
        if not self._is_off():
            self._note_write(args[0])

    def _before_safetensors(self, args: Arguments, kwargs: Keywords) -> None:
        if not self._is_off():
            self._note_write(argument(args, kwargs, 1, "filename"))
            shapes = {tuple(tensor.shape) for tensor in self._job.trained()}
            entries = argument(args, kwargs, 0, "tensor_dict").values()
            if any(tuple(entry["shape"] if isinstance(entry, dict) else entry.shape) in shapes for entry in entries):
                self._announce()

    def _before_torch_save(self, args: Arguments, _: object) -> None:
        if self._is_off():
            return
        self._job.note_saving()
        if self._is_announced:
            if self._has_optimizer and not self._had_optimizer_when_announced:  # The first file was an export.
                self._had_optimizer_when_announced = True
                self._job.send(Saving(place=here()))
            return
        trained = self._job.trained()
        if is_a(args[0], torch.TypedStorage):  # A pickle of tensors saves each one's memory by itself.
            values = args[0]._size()  # noqa: SLF001 (the public method warns)
            self._pickled_values += values * any(tensor.numel() == values for tensor in trained)
            has_weights = 2 * self._pickled_values > sum(tensor.numel() for tensor in trained)
        else:
            has_weights = _has_weights(args[0], trained)
        if has_weights:
            self._announce()

    def _announce(self) -> None:
        """Tell the command that weights are being saved, once between two feeds."""
        if self._is_off() or not self._job.trained():
            return
        self._job.note_saving()
        if self._is_announced:
            return
        self._is_announced = True
        self._had_optimizer_when_announced = self._has_optimizer
        if self._context.guard.is_watched_thread():
            self._job.send(Saving(state=self._job.describe_save(), place=here()))
        else:
            self._job.send(Saving(is_in_background=True, place=here()))

    def _holds_weights(self, path: str) -> bool:
        """Return whether a file has the very bytes of the largest trained parameter, as a pickle of arrays does."""
        largest = max(self._job.trained(), key=torch.numel, default=None)
        if largest is None or not (values := local_part(largest).detach().flatten()[:_SOUGHT_VALUES]).any():
            return False
        sought = values.cpu().clone().view(torch.uint8).numpy().tobytes()
        with suppress(OSError), open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as contents:
            return contents.find(sought) >= 0
        return False


def _is_importing() -> bool:
    return any(frame.f_code.co_filename.startswith("<frozen importlib") for frame in programs_frames())


def _is_empty(path: str) -> bool:
    return os.path.isfile(path) and not os.path.getsize(path)


def _has_weights(saved: Any, trained: list[torch.Tensor]) -> bool:
    """Return whether an object has tensors in the shapes of two trained parameters, or of the only one."""
    shapes = {tensor.shape for tensor in trained}
    missing = min(2, len(trained))
    waiting = [saved]
    for _ in range(_MOST_OBJECTS):
        if not waiting or not missing:
            break
        value = waiting.pop()
        if is_a(value, torch.Tensor):
            missing -= value.shape in shapes
        elif not is_a(value, type):
            parts = parts_of(value)
            inside = attributes_of(value).values() if parts is None else parts
            waiting[:0] = [part for part in inside if type(part) not in (int, float, str)][:_MOST_FILES]
    return bool(trained) and not missing
