"""Tells the user's code from that of libraries."""

import gc
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import accumulate, repeat, takewhile
from operator import call
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = ("site-packages", "dist-packages")
_libraries = {"torch", "torchdata", "torchmetrics"}
"""Packages that are not the user's even when they are run from a checkout, or from a folder of their own."""
_DEEPEST = 12
WRAPPER_FILE = "<hook-conformance watch, as importlib._bootstrap>"
"""The file name of the watcher's wrappers. `warnings` and `logging` pass over frames with its last two words in their
file name, so a `stacklevel` counts to the same line as without a wrapper."""
_WATCHERS = tuple(f"{Path(__file__).parents[2] / name}{os.sep}" for name in ("spec", "conformance"))
_OURS = (*_WATCHERS, f"{Path(__file__).parents[2] / 'reference_trainer'}{os.sep}", WRAPPER_FILE)


def add_libraries(packages: Iterable[str]) -> None:
    """Never take the lines of these top-level packages for the user's."""
    _libraries.update(packages)
    is_users.cache_clear()


def _folder_of(package: str) -> str | None:
    file = getattr(sys.modules.get(package), "__file__", None)
    return os.path.dirname(file) + os.sep if isinstance(file, str) else None


@lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    """Return whether a file is the user's. An installed package is if it is the one that `python -m` runs."""
    if filename.startswith(("<frozen", *_OURS, *filter(None, map(_folder_of, list(_libraries))))):
        return False
    if any(part in filename for part in _INSTALLED) or _is_installed_apart(filename):
        running = (getattr(sys.modules.get("__main__"), "__package__", None) or "").partition(".")[0]
        is_runner = running in ("pytest", "ipykernel", "IPython", "coverage")
        return not is_runner and filename.startswith(_folder_of(running) or "\0")
    return not filename.startswith(_STANDARD_LIBRARY)


def _is_installed_apart(filename: str) -> bool:
    """Return whether `pip install --target` has put a file in a folder on the path, which has not the program."""
    file = Path(filename)
    program = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "").absolute()
    folders = [Path(entry) for entry in list(sys.path) if type(entry) is str and os.path.isabs(entry)]
    apart = [folder for folder in folders if folder in file.parents and not program.is_relative_to(folder)]
    return any(file.relative_to(folder).parts[0] in _installed_in(folder) for folder in apart)


@lru_cache(maxsize=64)
def _installed_in(folder: Path) -> frozenset[str]:
    """Return the packages and modules of the distributions in a folder."""
    names: set[str] = set()
    for record in folder.glob("*.dist-info/RECORD"):
        with suppress(OSError):
            names.update(re.findall(r"(?m)^[^/,\n]+", record.read_text(encoding="utf-8", errors="replace")))
    return frozenset(names)


@lru_cache(maxsize=4096)
def is_machinery(filename: str) -> bool:
    """Return whether a file is Python's, torch's or the profiler's own, whose lines tell a user nothing."""
    if filename.startswith(("<frozen", *_OURS, _folder_of("torch") or "\0")):
        return True
    return filename.startswith(_STANDARD_LIBRARY) and not any(part in filename for part in _INSTALLED)


def is_watchers(filename: str) -> bool:
    """Return whether a file is the watcher's or the profiler's. Time that is spent there is no line's."""
    return filename.startswith(_WATCHERS)


@lru_cache(maxsize=4096)
def short_place(filename: str, line: int) -> str:
    """As `place`. A file outside the current folder is named from its package on, or with its own folder alone."""
    for folder in _INSTALLED:
        if folder + os.sep in filename:
            return f"{filename.rpartition(folder + os.sep)[2]}:{line}"
    whole = place(filename, line)
    return os.path.join(*Path(whole).parts[-2:]) if os.path.isabs(whole) else whole


@lru_cache(maxsize=4096)
def place(filename: str, line: int | None) -> str:
    """As `file:line`, from the current folder if the file is in it."""
    try:
        return f"{Path(filename).relative_to(Path.cwd())}:{line}"
    except (ValueError, OSError):
        return f"{filename}:{line}"


def frame_of(thread: int) -> FrameType | None:
    """Return a thread's innermost frame. Those of its callers are made here too, so that `f_back` is safe."""
    frame: FrameType | None = without_collection(sys._current_frames).get(thread)  # noqa: SLF001 (documented)
    if frame is None:
        return None
    callers = takewhile(bool, accumulate(repeat("f_back"), getattr, initial=frame))
    without_collection(partial(list, callers))
    return frame


def without_collection(read: Callable[[], Any]) -> Any:
    """Call a built-in function that reads another thread's frames.

    Python 3.11 may collect garbage in the middle of that. A callback or a finalizer then lets the other thread run on
    and free the frame, and the process crashes.
    """
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return read()
    try:
        # No bytecode runs between the three, so no other thread finds the collector off.
        return list(map(call, (gc.disable, read, gc.enable)))[1]
    except BaseException:
        gc.enable()
        raise


def users_frame(frame: FrameType | None) -> FrameType | None:
    """Return the innermost frame of the user's, from this one outwards."""
    while frame is not None and (not is_users(frame.f_code.co_filename) or _is_generated(frame.f_code)):
        frame = frame.f_back
    return frame


def _is_generated(code: CodeType) -> bool:
    """Return whether this is the `__init__` that a dataclass was given, which has no lines to show."""
    return code.co_filename == "<string>" and code.co_name == "__init__"


def stack_of(frame: FrameType | None) -> tuple[str, ...]:
    """Return the user's frames and the innermost few of any kind, the innermost last."""
    frames = [entry for entry in traceback.extract_stack(frame) if not entry.filename.startswith(_OURS)]
    shown = [entry for entry in frames[:-2] if is_users(entry.filename)] + frames[-2:]
    return tuple(f"{place(entry.filename, entry.lineno)} in {entry.name}: {entry.line}" for entry in shown[-_DEEPEST:])
