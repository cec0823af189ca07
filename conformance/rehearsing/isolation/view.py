"""Gives a process a view of the machine's files in which all that it changes goes to a folder of layers.

It is a mount namespace with an overlay for each file system. The kernel does the work, so it holds for any program.
"""

import fcntl
import os
import re
import shutil
import socket
import struct
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from conformance.rehearsing.isolation import linux

_OF_THE_KERNEL = ("/proc", "/sys", "/dev")
_SHARED_MEMORY = "/dev/shm"
_LARGEST_COPIED = 2**20
_SET_INTERFACE_FLAGS = 0x8914
_UP_AND_LOOPBACK = 0x49
_KEPT_FLAGS = ("ST_NOSUID", "ST_NODEV", "ST_NOEXEC")
"""A remount may not drop these. Their values are those of `mount`'s flags."""


def layer_name(folder: str) -> str:
    """Return the name of the layer that holds the changes to a folder."""
    return quote(folder, safe="")


@dataclass(frozen=True)
class View:
    """Where a view keeps its changes, and what it leaves out."""

    layers: Path
    scratch: Path
    """An empty folder on the same file system."""
    shared: Path
    """The one folder whose changes are real."""
    hidden: Collection[str]
    """Files and folders that the process does not see."""
    has_network: bool

    def enter(self) -> None:
        """Put this process, which must have one thread, in the view. It raises `OSError` if the system forbids that."""
        start = os.getcwd()
        _unshare(linux.NEW_MOUNTS if self.has_network else linux.NEW_MOUNTS | linux.NEW_NETWORK)
        linux.mount("none", "/", flags=linux.RECURSIVE | linux.PRIVATE)
        root = self.scratch / "root"
        root.mkdir()
        builder = _Builder(self, str(root), [start, str(Path.home()), str(self.layers.parent)])
        builder.cover("/")
        for folder in _OF_THE_KERNEL:
            linux.mount(folder, f"{root}{folder}", flags=linux.BIND | linux.RECURSIVE)
        builder.cover_shared_memory()
        linux.mount(str(self.shared), f"{root}{self.shared}", flags=linux.BIND)
        if not self.has_network:
            _bring_up_loopback(self.scratch / "hosts", f"{root}/etc/hosts")
        os.chroot(root)
        os.chdir(start)
        for path in self.hidden:  # From here on, deleting a file only marks it in a layer.
            if os.path.realpath(path).startswith((*(f"{folder}/" for folder in _OF_THE_KERNEL), str(self.shared))):
                continue
            if os.path.isdir(path) and not os.path.islink(path):
                shutil.rmtree(path, ignore_errors=True)
            else:
                with suppress(OSError):
                    os.unlink(path)


class _Builder:
    """Mounts the view under a new root."""

    def __init__(self, view: View, root: str, written: list[str]) -> None:
        self._view = view
        self._root = root
        self._written = [os.path.realpath(folder) for folder in written]
        lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
        self._mounts = sorted({_unescaped(line.split()[4]) for line in lines})
        self._is_privileged = Path("/proc/self/uid_map").read_text().split() == ["0", "0", str(2**32 - 1)]

    def cover(self, path: str) -> None:
        """Show a file or a folder under the new root, with all that is mounted in it."""
        if path in _OF_THE_KERNEL:
            return
        inside = [mount for mount in self._mounts if _is_inside(mount, path)]
        try:
            self._overlay(path, self._view.layers)
        except OSError:
            if inside and os.path.isdir(path):  # Without privileges, a folder with a mount in it cannot be a layer.
                self._rebuild(path)
            else:
                self._show_read_only(path)
            return
        for mount in inside:
            if not any(_is_inside(mount, other) for other in (*inside, *_OF_THE_KERNEL)):
                self.cover(mount)

    def cover_shared_memory(self) -> None:
        """Keep the changes to shared memory in memory, and only for as long as the view lasts."""
        memory = self._view.scratch / "memory"
        memory.mkdir()
        linux.mount("tmpfs", str(memory), "tmpfs")
        try:
            self._overlay(_SHARED_MEMORY, memory, memory)
        except OSError:
            if os.path.isdir(_SHARED_MEMORY):
                linux.mount("tmpfs", self._root + _SHARED_MEMORY, "tmpfs")

    def _overlay(self, folder: str, layers: Path, scratch: Path | None = None) -> None:
        """Show a folder with a layer over it, or raise `OSError`."""
        if not os.path.isdir(folder):
            raise NotADirectoryError(folder)
        upper = self._layer(folder, layers)
        work = (scratch or self._view.scratch) / f"work-{layer_name(folder)}"
        work.mkdir(exist_ok=True)
        # Without privileges, the kernel cannot copy another user's folder up, so those on the way are made here.
        if not self._is_privileged:
            for written in self._written:
                if _is_inside(written, folder) and not any(_is_inside(mount, folder) for mount in self._mounts):
                    with suppress(OSError):
                        (upper / os.path.relpath(written, folder)).mkdir(parents=True, exist_ok=True)
        marks = "redirect_dir=on,index=off" if self._is_privileged else "userxattr"
        with _named(folder) as lower_name, _named(upper) as upper_name, _named(work) as work_name:
            options = f"lowerdir={lower_name},upperdir={upper_name},workdir={work_name},{marks}"
            linux.mount("overlay", self._root + folder, "overlay", options=options)

    def _layer(self, folder: str, layers: Path) -> Path:
        layer = layers / layer_name(folder)
        if not layer.exists():
            layer.mkdir()
            layer.chmod(os.stat(folder).st_mode | 0o700)
        return layer

    def _rebuild(self, folder: str) -> None:
        """Show a folder as a new one, with each of its entries covered or copied."""
        try:
            layer = self._layer(folder, self._view.layers)
            entries = list(os.scandir(folder))
        except OSError:
            return
        is_new = not any(layer.iterdir())
        linux.mount(str(layer), self._root + folder, flags=linux.BIND)
        for entry in entries:
            stand_in = layer / entry.name
            with suppress(OSError):
                if entry.is_dir(follow_symlinks=False):
                    stand_in.mkdir(exist_ok=True)
                    self.cover(entry.path)
                elif entry.is_file(follow_symlinks=False) and entry.stat().st_size > _LARGEST_COPIED:
                    stand_in.touch()
                    self._show_read_only(entry.path)
                elif is_new and (entry.is_symlink() or entry.is_file()):
                    shutil.copy2(entry.path, stand_in, follow_symlinks=False)

    def _show_read_only(self, path: str) -> None:
        target = self._root + path
        try:
            flags = os.statvfs(path).f_flag & sum(getattr(os, name) for name in _KEPT_FLAGS)
            linux.mount(path, target, flags=linux.BIND)
        except OSError:
            return  # The process will not see it.
        linux.mount("none", target, flags=linux.REMOUNT | linux.BIND | linux.READ_ONLY | flags)


def _unshare(namespaces: int) -> None:
    """Enter new namespaces. Without the right to, enter a user namespace too, as the same user."""
    try:
        linux.call("unshare", namespaces)
    except PermissionError:
        user = os.getuid()
        group = os.getgid()
        linux.call("unshare", namespaces | linux.NEW_USERS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def _bring_up_loopback(own_hosts: Path, hosts: str) -> None:
    """Let the job's processes reach each other, also by this machine's name."""
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP_AND_LOOPBACK))
    own_hosts.write_text(f"127.0.0.1 localhost {socket.gethostname()}\n::1 localhost\n", encoding="utf-8")
    with suppress(OSError):
        linux.mount(str(own_hosts), hosts, flags=linux.BIND)


@contextmanager
def _named(folder: str | Path) -> Iterator[str]:
    """Yield a name for a folder that has no comma or colon, which `mount` would read as separators."""
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{handle}"
    finally:
        os.close(handle)


def _is_inside(path: str, folder: str) -> bool:
    return path != folder and path.startswith(folder.rstrip("/") + "/")


def _unescaped(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda found: bytes([int(found[1], 8)]), field))
