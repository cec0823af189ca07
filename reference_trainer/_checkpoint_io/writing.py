"""Writes a checkpoint so that, whenever the process or the machine stops, the old file or the new one is whole."""

import errno
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import torch

from reference_trainer._base.paths import Location
from reference_trainer._base.urls import is_url, upload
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
        link.replace(path)
    except (OSError, NotImplementedError):
        link.unlink(missing_ok=True)
        with target.open("rb") as source:
            _save(path, lambda file: shutil.copyfileobj(source, file))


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
                partial.replace(path)  # While it is still locked.
        if sys.platform == "win32":
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()
    _sync_folder(path.parent)


def _partial(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}{_PARTIAL}")


def _lock(file: IO[bytes]) -> None:
    """The lock dies with its process. Windows needs none, since it refuses to delete an open file."""
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_orphans(folder: Path) -> None:
    """Delete what killed processes were writing."""
    for partial in [folder / name for name in os.listdir(folder) if name.endswith(_PARTIAL)]:
        with suppress(OSError):
            if partial.stat().st_size:  # The writer of an empty one may be about to lock it.
                with partial.open("r+b") as file:
                    _lock(file)
                partial.unlink()


def _sync_folder(folder: Path) -> None:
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
