"""Writes a checkpoint so that, whenever the process or the machine stops, the old file or the new one is whole."""

import errno
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

import torch

from reference_trainer._base.paths import Location
from reference_trainer._base.urls import is_url, upload
from reference_trainer._checkpoint_io.folders import UNFINISHED, is_sharded_checkpoint, making_room
from reference_trainer._checkpoint_io.plain_types import to_plain_types

if sys.platform != "win32":
    import fcntl

_PARTIAL = ".ckpt-partial"


def write_checkpoint(checkpoint: dict[str, Any], path: Location) -> None:
    def fill(file: IO[bytes]) -> None:
        torch.save(to_plain_types(checkpoint), file)

    with _checksums():
        if is_url(path):
            _upload(str(path), fill)
        else:
            _save(Path(path), fill)


def _upload(url: str, fill: Callable[[IO[bytes]], None]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        _save(staged := Path(folder, "upload.ckpt"), fill)
        try:
            upload(staged, url)
        except Exception as error:  # Each store's client has errors of its own.
            raise OSError(errno.EIO, f"Could not upload the checkpoint ({error})", url) from error


def link_checkpoint(target: Path, path: Path) -> None:
    """Make `path` a symlink to `target`, or a copy where there are none, as on FAT or for most Windows accounts."""
    link = _partial(path)
    try:
        link.symlink_to(os.path.relpath(target, path.parent))
        _put_in_place(link, path)
    except (OSError, NotImplementedError):
        link.unlink(missing_ok=True)
        if target.is_dir():
            _copy_folder(target, path)
            return
        with target.open("rb") as source:
            _save(path, lambda file: shutil.copyfileobj(source, file))


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keep a hidden folder that is being written from being taken for an orphan, for as long as this process lives."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    _remove_orphans(folder.parent)
    claim = folder.with_suffix(_PARTIAL)
    try:
        with claim.open("wb", buffering=0) as file:
            with suppress(OSError):
                _lock(file)
            file.write(b"claimed")
            yield
    finally:
        claim.unlink(missing_ok=True)


def _copy_folder(source: Path, path: Path) -> None:
    copy = _partial(path).with_suffix(UNFINISHED)
    with claimed(copy):
        shutil.copytree(source, copy)
        with making_room(path) if os.path.lexists(path) else nullcontext():
            copy.rename(path)


def _put_in_place(file: Path, path: Path) -> None:
    is_folder = not path.is_symlink() and is_sharded_checkpoint(path)
    with making_room(path) if is_folder else nullcontext():
        file.replace(path)


def _save(path: Path, fill: Callable[[IO[bytes]], None]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_orphans(path.parent)  # First, since they may be what fills the disk.
        _write(path, fill)
    except (OSError, RuntimeError) as error:
        # torch trips over the half-written archive, and that error hides the one from the file system.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        problem = f"Could not save the checkpoint ({cause.strerror or cause})"
        raise OSError(cause.errno or errno.EIO, problem, str(path)) from error


def _write(path: Path, fill: Callable[[IO[bytes]], None]) -> None:
    partial = _partial(path)
    try:
        with partial.open("wb") as file:
            with suppress(OSError):  # Where locks do not work, nobody can take this for an orphan either.
                _lock(file)
            fill(file)
            file.flush()
            os.fsync(file.fileno())
            if sys.platform != "win32":
                _put_in_place(partial, path)  # While it is still locked.
        if sys.platform == "win32":
            _put_in_place(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()
    sync_folder(path.parent)


def _partial(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}{_PARTIAL}")


def _lock(file: IO[bytes]) -> None:
    """The lock dies with its process. Windows needs none, since it refuses to delete an open file."""
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_orphans(folder: Path) -> None:
    """Delete what killed processes were writing."""
    names = os.listdir(folder)
    for partial in [folder / name for name in names if name.endswith(_PARTIAL)]:
        with suppress(OSError):
            if partial.stat().st_size:  # The writer of an empty one may be about to lock it.
                with partial.open("r+b") as file:
                    _lock(file)
                partial.unlink()
    for unfinished in [folder / name for name in names if name.endswith(UNFINISHED)]:
        if not unfinished.with_suffix(_PARTIAL).exists():
            shutil.rmtree(unfinished, ignore_errors=True)


def sync_folder(folder: Path) -> None:
    """Make the new name last, before an older checkpoint is deleted. Not every file system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _checksums() -> Iterator[None]:
    earlier = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(earlier)
