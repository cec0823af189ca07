"""Keeps the watcher's faults away from the program, and the program's other threads away from the watcher."""

import inspect
import sys
import traceback
from collections.abc import Callable
from threading import get_ident
from types import TracebackType
from typing import Any

from conformance.watching.runtime.places import WATCHERS_FILES
from conformance.watching.runtime.static import unwrapped
from conformance.watching.runtime.torch_private import never_compile
from spec.profiling.places import frame_of

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Enter = Callable[[Arguments, Keywords], Any]
"""Is given a call's arguments. It returns a token for `Leave`, or `None` to leave the call alone."""
Leave = Callable[[Any, Any, BaseException | None], None]
"""Is given that token, the call's result, and its exception."""
_MOST_FAULTS = 5


class Guard:
    """Knows which thread is watched, and what has gone wrong in the watcher."""

    def __init__(self) -> None:
        self.thread: int | None = get_ident()
        """`None` once watching is over."""
        self.faults: list[str] = []
        self.was_interrupted = False
        """Whether the program's signal handler has raised inside the watcher, which may have left it half way."""

    def is_watched_thread(self) -> bool:
        return self.thread == get_ident()

    def has_watched_thread_ended(self) -> bool:
        return self.thread is None or frame_of(self.thread) is None

    def watch_this_thread(self) -> None:
        self.thread = get_ident()

    def end(self) -> None:
        self.thread = None

    def fault(self) -> None:
        """Keep the exception that is being handled for the report. The run goes on.

        One that a signal handler has raised is the program's own, and is raised again. Watching ends there.
        """
        if _is_from_a_signal_handler(sys.exc_info()[2]):
            self.was_interrupted = True
            self.end()
            raise
        if self.was_interrupted:
            return
        text = traceback.format_exc(limit=-3)
        if len(self.faults) < _MOST_FAULTS and text not in self.faults:
            self.faults.append(text)


class Observer:
    """Runs `enter` and `leave` around a call. Neither can raise into the program."""

    __slots__ = ("enter", "guard", "leave", "on_any_thread")

    def __init__(self, guard: Guard, enter: Enter, leave: Leave | None = None, *, on_any_thread: bool = False) -> None:
        self.guard = guard
        self.enter = enter
        self.leave = leave or _do_nothing
        self.on_any_thread = on_any_thread
        for handler in (self.enter, self.leave):
            never_compile(unwrapped(handler), nor_what_it_calls=True)

    def before(self, args: Arguments, kwargs: Keywords) -> Any:
        thread = self.guard.thread
        if thread == get_ident() or (self.on_any_thread and thread is not None):
            enter = self.enter
            try:
                return enter(args, kwargs)
            except Exception:
                self.guard.fault()
        return None

    def after(self, token: Any, result: Any, error: BaseException | None) -> None:
        if self.guard.thread is not None:
            leave = self.leave
            try:
                leave(token, result, error)
            except Exception:
                self.guard.fault()

    def failed(self, token: Any, error: BaseException) -> None:
        """As `after`. It also takes the wrapper's frame out of the traceback, which the program may print."""
        own = sys.exc_info()[2]
        if own is not None and own.tb_next is not None:
            BaseException.with_traceback(error, own.tb_next)
        if token is not None:
            self.after(token, None, error)

    def __reduce__(self) -> tuple[Any, ...]:
        # A class that is pickled by value takes its wrappers along. They must load where the watcher is absent.
        return type(None), ()


def _is_from_a_signal_handler(trace: TracebackType | None) -> bool:
    """Return whether a traceback has a handler's frame. Python gives a handler the frame that it has interrupted."""
    for frame, _ in traceback.walk_tb(trace):
        if frame.f_back is None or frame.f_code.co_filename.startswith(WATCHERS_FILES):
            continue
        code = frame.f_code
        for name in code.co_varnames[: code.co_argcount + bool(code.co_flags & inspect.CO_VARARGS)]:
            value = frame.f_locals.get(name)
            if value is frame.f_back or (type(value) is tuple and any(item is frame.f_back for item in value)):
                return True
    return False


def _do_nothing(*_: object) -> None:
    pass


for _method in (Guard.fault, Observer.before, Observer.after, Observer.failed):
    never_compile(_method, nor_what_it_calls=True)
