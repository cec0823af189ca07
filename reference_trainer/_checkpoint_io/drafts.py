"""A sharded checkpoint while it is written, which one rename or one upload turns into the real one."""

import os
import shutil
import uuid
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

from reference_trainer._base import paths
from reference_trainer._base.errors import CheckpointError
from reference_trainer._base.paths import Location
from reference_trainer._base.urls import is_url
from reference_trainer._checkpoint_io.folders import HEAD, UNFINISHED, inside, making_room, remove_shards
from reference_trainer._checkpoint_io.writing import claimed, sync_folder, write_checkpoint

_BEING_WRITTEN: set[str] = set()
"""In a bucket, the shards of a later save may already lie beside those of the one that is being finished."""


class Draft:
    """The first rank makes one, and all ranks write into its `folder`. Then comes `commit` or `discard`."""

    def __init__(self, path: Location) -> None:
        token = uuid.uuid4().hex
        self.name = f"shards-{token}"
        self._cleanup = ExitStack()
        self._path = path if is_url(path) else Path(os.path.abspath(path))
        self._parent = self._path
        if isinstance(self._path, Path):
            self._parent = self._path.with_name(f".{token}{UNFINISHED}")
            self._cleanup.enter_context(claimed(self._parent))
            self._cleanup.callback(shutil.rmtree, self._parent, ignore_errors=True)
            Path(self._parent, self.name).mkdir(parents=True)
        self.folder = inside(self._parent, self.name)
        _BEING_WRITTEN.add(self.name)
        self._cleanup.callback(_BEING_WRITTEN.discard, self.name)

    def commit(self, head: dict[str, Any], sizes: dict[str, int]) -> None:
        """`sizes` are those of the files that the ranks say they have written."""
        with self._cleanup:
            found = paths.sizes_in(self.folder)
            if lacking := [file for file, size in sizes.items() if found.get(file) != size]:
                raise CheckpointError(
                    f"{self._path} was not saved: the first rank cannot see {lacking[0]}, which another has written. "
                    "Save to a file system or a bucket that all ranks share."
                )
            if isinstance(self._path, Path):
                self._commit_locally(head, self._path)
            else:
                write_checkpoint(head, inside(self._path, HEAD))
                if paths.is_file(self._path):  # An earlier single file of that name would be read in its place.
                    paths.remove(self._path)
            remove_shards(self._path, but_for=set(_BEING_WRITTEN))

    def discard(self) -> None:
        self._cleanup.close()

    def _commit_locally(self, head: dict[str, Any], path: Path) -> None:
        sync_folder(Path(self.folder))
        if path.is_dir() and not path.is_symlink():
            shutil.move(self.folder, path / self.name)
            sync_folder(path)
            write_checkpoint(head, path / HEAD)
            return
        write_checkpoint(head, Path(self._parent, HEAD))
        with making_room(path) if os.path.lexists(path) else nullcontext():
            os.rename(self._parent, path)
            sync_folder(path.parent)
