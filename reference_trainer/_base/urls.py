"""Files at fsspec URLs, such as those in a bucket."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import time
import uuid
import warnings
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

# The `put_file` of s3fs, gcsfs, adlfs and ossfs makes one request, or commits its parts once all have arrived. Others,
# such as those of the Hugging Face Hub and of OCI, use fsspec's own, which publishes what it has when interrupted.
_WHOLE_UPLOADS_ONLY = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "oss"}
_FREE_SECONDS = 1.0
_SHARE_OF_TIME = 0.02


def is_url(location: object) -> bool:
    return isinstance(location, str) and re.match(r"(\w+::)*[a-zA-Z][\w+.-]+://", location) is not None


def file_system(url: str) -> tuple[Any, str]:
    """Return the URL's fsspec file system, and its path in that."""
    import fsspec  # Here, to keep it out of the package's import time.

    system, path = fsspec.core.url_to_fs(url)
    system.invalidate_cache()  # Another process may have written since.
    return system, path


def names_in(folder: str) -> list[str]:
    system, path = file_system(folder)
    try:
        entries = [entry.rstrip("/") for entry in system.ls(path, detail=False)]
        return [entry.rpartition("/")[2] for entry in entries if entry != path.rstrip("/")]  # A file lists itself.
    except (FileNotFoundError, NotADirectoryError):
        return []


def download(url: str, file: IO[bytes]) -> None:
    system, path = file_system(url)
    with system.open(path, "rb") as source:
        shutil.copyfileobj(source, file, 2**24)


def upload(source: Path, url: str) -> None:
    """Put a whole file at `url`, or leave what is there.

    A file that fsspec opens for writing would not do: closing it after a failure publishes the part that was written.
    """
    system, path = file_system(url)
    protocols = {system.protocol} if isinstance(system.protocol, str) else set(system.protocol)
    if protocols & _WHOLE_UPLOADS_ONLY:
        system.put_file(str(source), path)
        return
    folder = path.rpartition("/")[0]
    partial = f"{folder}/.{uuid.uuid4().hex}.partial"
    system.makedirs(folder, exist_ok=True)
    try:
        system.put_file(str(source), partial)
        system.mv(partial, path)
    except BaseException:
        with suppress(Exception):
            system.rm_file(partial)
        raise


class Mirror:
    """A temporary folder that stands in for the one at `url`, for writers that append or need a real path."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self.folder = Path(tempfile.mkdtemp())
        self._uploaded: dict[Path, tuple[int, int]] = {}
        self._began = time.monotonic()
        self._seconds_uploading = 0.0
        weakref.finalize(self, _remove_if_made_by, os.getpid(), self.folder)

    def fetch(self, name: str) -> None:
        """Start from the file of that name at the URL, if there is one."""
        system, path = file_system(f"{self.url}/{name}")
        if system.isfile(path):
            copy = self.folder / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            system.get_file(path, str(copy))
            self._uploaded[copy] = _stamp(copy)

    def push(self) -> None:
        """Upload the files that have changed."""
        started = time.monotonic()
        try:
            for path in sorted(entry for entry in self.folder.rglob("*") if entry.is_file()):
                if self._uploaded.get(path) != (stamp := _stamp(path)):
                    upload(path, f"{self.url}/{path.relative_to(self.folder).as_posix()}")
                    self._uploaded[path] = stamp
        finally:
            self._seconds_uploading += time.monotonic() - started

    def push_if_cheap(self) -> None:
        """Upload what has changed, unless uploads have had their share of the time.

        Each upload sends a whole file, so they are spaced out. A failed one is made up for by the next.
        """
        if self._seconds_uploading <= _FREE_SECONDS + _SHARE_OF_TIME * (time.monotonic() - self._began):
            self.try_to_push()

    def try_to_push(self) -> None:
        try:
            self.push()
        except Exception as error:  # Each store's client has errors of its own.
            warnings.warn(f"{self.url} cannot be written now, and is tried again later: {error}", stacklevel=1)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.url,)


def _stamp(path: Path) -> tuple[int, int]:
    """Return what tells whether a file has changed."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _remove_if_made_by(process: int, folder: Path) -> None:
    if os.getpid() == process:  # A loader's worker is a fork.
        shutil.rmtree(folder, ignore_errors=True)
