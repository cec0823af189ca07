"""Tells the user's code from that of libraries."""

import os
import sys
import sysconfig
import traceback
from functools import lru_cache
from pathlib import Path
from types import FrameType

_OURS = tuple(f"{Path(__file__).parents[2] / name}{os.sep}" for name in ("spec", "conformance", "reference_trainer"))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = ("site-packages", "dist-packages")
# These are also run from checkouts and folders of their own.
_LIBRARIES = (
    *("torch", "torchdata", "torchmetrics", "torchtnt", "ignite", "transformers", "accelerate"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"),
)
_DEEPEST = 12


def _folder_of(package: str) -> str | None:
    file = getattr(sys.modules.get(package), "__file__", None)
    return os.path.dirname(file) + os.sep if isinstance(file, str) else None


@lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    """An installed package is the user's if it is the one that `python -m` runs."""
    if filename.startswith(("<frozen", *_OURS, *filter(None, map(_folder_of, _LIBRARIES)))):
        return False
    if any(part in filename for part in _INSTALLED):
        running = (getattr(sys.modules.get("__main__"), "__package__", None) or "").partition(".")[0]
        is_runner = running in ("pytest", "ipykernel", "IPython", "coverage")
        return not is_runner and filename.startswith(_folder_of(running) or "\0")
    return not filename.startswith(_STANDARD_LIBRARY)


@lru_cache(maxsize=4096)
def place(filename: str, line: int | None) -> str:
    """As `file:line`, from the current folder if the file is in it."""
    try:
        return f"{Path(filename).relative_to(Path.cwd())}:{line}"
    except (ValueError, OSError):
        return f"{filename}:{line}"


def frame_of(thread: int) -> FrameType | None:
    return sys._current_frames().get(thread)  # noqa: SLF001 (documented, despite its name)


def users_frame(frame: FrameType | None) -> FrameType | None:
    """The innermost frame of the user's, from this one outwards."""
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def stack_of(frame: FrameType | None) -> tuple[str, ...]:
    """The user's frames and the innermost few of any kind, the innermost last."""
    frames = [each for each in traceback.extract_stack(frame) if not each.filename.startswith(_OURS)]
    shown = [each for each in frames[:-2] if is_users(each.filename)] + frames[-2:]
    return tuple(f"{place(each.filename, each.lineno)} in {each.name}: {each.line}" for each in shown[-_DEEPEST:])
