"""What a rehearsed job has written. It can be copied at a kill, and put back for a restart."""

import os
import shutil
import stat
import sys
from collections.abc import Collection
from contextlib import suppress
from enum import Enum, auto
from itertools import count
from pathlib import Path
from urllib.parse import unquote

from conformance.rehearsing.isolation.fence import fence_in
from conformance.rehearsing.isolation.keeper import CannotStart, Keeper
from conformance.rehearsing.isolation.view import View


class Protection(Enum):
    """How the user's files are kept from the job."""

    VIEW = auto()
    """The job may write anywhere, and all of it goes to layers."""
    FENCE = auto()
    """The job can write only in its own folder."""
    NONE = auto()


class Disk:
    """The files that a job has written, apart from the user's."""

    def __init__(self, workspace: Path, shared: Path, protection: Protection, *, has_network: bool) -> None:
        self.protection = protection
        self.has_network = has_network
        self.own_folder = workspace / "job"
        """What `{dir}` stands for."""
        self.temporary_folder = workspace / "tmp"
        self.hidden: Collection[str] = ()
        """What a job that starts afresh does not see."""
        self._workspace = workspace
        self._shared = shared
        self._changes = workspace / "layers" if protection is Protection.VIEW else self.own_folder
        self._scratch = workspace / "scratch"
        self._numbers = count()
        self._is_fresh = True
        self.own_folder.mkdir(exist_ok=True)

    def reset(self, snapshot: Path | None = None) -> None:
        """Make the files those of a snapshot, or those before any run."""
        for folder in (self._changes, self._scratch, self.temporary_folder):
            remove(folder)
            folder.mkdir()
        self._is_fresh = snapshot is None
        if snapshot is not None:
            _copy(snapshot, self._changes)

    def snapshot(self) -> Path:
        """Copy the files as they are now. That is what a kill would leave of them."""
        copy = self._workspace / f"snapshot-{next(self._numbers)}"
        _copy(self._changes, copy)
        return copy

    def size(self) -> int:
        """Return how many bytes the job has written and kept."""
        total = 0
        for folder, _, names in os.walk(self._changes):
            for name in names:
                with suppress(OSError):
                    total += os.lstat(os.path.join(folder, name)).st_size
        return total

    def holds(self, path: str) -> bool:
        """Return whether a snapshot would have a file that the job writes at this path."""
        if self.protection is Protection.VIEW:
            return not path.startswith("/dev/")
        return Path(path).is_relative_to(self.own_folder)

    def has(self, snapshot: Path, path: str) -> bool:
        """Return whether the job had written a file or a folder by the time of a snapshot."""
        layers = {str(self.own_folder): snapshot}
        if self.protection is Protection.VIEW:
            layers = {unquote(layer.name): layer for layer in snapshot.iterdir()}
        real = Path(os.path.realpath(path))
        copies = [layer / real.relative_to(folder) for folder, layer in layers.items() if real.is_relative_to(folder)]
        return any(os.path.lexists(copy) and not copy.is_char_device() for copy in copies)

    def isolate(self) -> None:
        """Protect the user's files from this process and its children."""
        if self.protection is Protection.VIEW:
            hidden = self.hidden if self._is_fresh else ()
            View(self._changes, self._scratch, self._shared, hidden, self.has_network).enter()
        elif self.protection is Protection.FENCE:
            fence_in(map(str, (self.own_folder, self.temporary_folder, self._shared, "/dev")))

    def obstacle(self) -> str:
        """Return why this protection cannot be had on this machine, or nothing if it can."""
        if self.protection is Protection.NONE:
            return ""
        if sys.platform != "linux":
            return "this is not Linux"
        self.reset()
        outside = self._workspace / "outside"
        script = f"open({str(self.own_folder / 'inside')!r}, 'x')\nopen({str(outside)!r}, 'x')"
        log = self._shared / "trial.log"
        try:
            with Keeper([sys.executable, "-I", "-S", "-c", script], os.environ, log, self.isolate) as keeper:
                keeper.status()
        except CannotStart as error:
            return str(error)
        if outside.exists() or not self.has(self._changes, str(self.own_folder / "inside")):
            outside.unlink(missing_ok=True)
            return f"it does not work on the file system of {self._workspace.parent}"
        return ""


def remove(folder: Path) -> None:
    """Delete a folder of the rehearsal's, whatever rights the job or the kernel have left on what is in it."""
    for parent, names, _ in os.walk(folder):
        for name in names:
            path = os.path.join(parent, name)
            if not os.path.islink(path):
                with suppress(OSError):
                    os.chmod(path, stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)


def _copy(source: Path, destination: Path) -> None:
    try:
        shutil.copytree(source, destination, symlinks=True, copy_function=_copy_file, dirs_exist_ok=True)
    except shutil.Error as error:
        for path, _, reason in error.args[0]:
            if os.path.lexists(path):  # Another thread of the job may have deleted a file meanwhile.
                raise OSError(f"Cannot copy {path}: {reason}") from None


def _copy_file(source: str, destination: str) -> None:
    mode = os.lstat(source).st_mode
    if stat.S_ISCHR(mode):  # An overlay's mark of a deleted file.
        os.mknod(destination, mode, 0)
    elif stat.S_ISREG(mode):
        shutil.copy2(source, destination)
