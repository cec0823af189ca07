"""Finds the line of the user's that an observation belongs to."""

import inspect
import os
from collections.abc import Collection, Iterator
from types import FrameType
from typing import Any

from conformance.watching.runtime.static import code_of
from spec.profiling.places import WRAPPER_FILE, is_users, place, users_frame

WATCHERS_FILES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, WRAPPER_FILE)


def here() -> str:
    """Return the innermost line of the user's that is running."""
    frame = users_frame(inspect.currentframe())
    return "" if frame is None else place(frame.f_code.co_filename, frame.f_lineno)


def users_site() -> tuple[int, int] | None:
    """Return numbers that tell the user's running call from others. It is quicker than `here`."""
    frame = users_frame(inspect.currentframe())
    return None if frame is None else (id(frame.f_code), frame.f_lasti)


def defined_at(function: Any) -> str:
    """Return the line at which the user defined a function. It is empty for a library's."""
    code = code_of(function)
    if code is None or not is_users(code.co_filename):
        return ""
    return place(code.co_filename, code.co_firstlineno)


def programs_frames() -> Iterator[FrameType]:
    """Yield this thread's frames from the innermost outwards, without the watcher's own."""
    frame = inspect.currentframe()
    while frame is not None:
        if not frame.f_code.co_filename.startswith(WATCHERS_FILES):
            yield frame
        frame = frame.f_back


def frames_of_the_script() -> Iterator[FrameType]:
    """Yield the user's running functions, up to the script. What has started that is another program."""
    for frame in programs_frames():
        if is_users(frame.f_code.co_filename) and "spawn_main" not in frame.f_code.co_names:
            yield frame
            if frame.f_code.co_name == "<module>":
                return


def users_call(passed_on_by: Collection[str] = ()) -> str:
    """Return the line that made the call being observed, unless a library made it.

    Functions with the names in `passed_on_by` only hand the call on.
    """
    for frame in programs_frames():
        if frame.f_code.co_name not in passed_on_by or is_users(frame.f_code.co_filename):
            filename = frame.f_code.co_filename
            return place(filename, frame.f_lineno) if is_users(filename) else ""
    return ""
