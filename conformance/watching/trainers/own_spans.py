"""Gives a row to each span that the user's code opens on a trainer's profiler."""

import contextlib
import inspect
from collections.abc import Iterable
from types import CodeType
from typing import Any

from conformance.watching.session import WATCHER_FOLDER, EntryPoint, Session
from spec.profiling.places import is_users


def attach(session: Session, call: EntryPoint, profiler: Any, hosts: Iterable[Any]) -> None:
    """The trainer opens dozens of spans in a step, so they are looked at only if one of `hosts` mentions a profiler."""
    functions = [each for kind in set(map(type, hosts)) for base in kind.__mro__ for each in vars(base).values()]
    codes = [getattr(inspect.unwrap(each), "__code__", None) for each in functions if inspect.isfunction(each)]
    if not any(code and is_users(code.co_filename) and _mentions_profiler(code) for code in codes):
        return
    opened: list[str] = []

    def start(args: Any, kwargs: Any) -> None:
        name = _name(args, kwargs)
        if session.entry is call and isinstance(name, str) and _is_users_call():
            opened.append(name)
            session.recorder.start(name)

    def stop(args: Any, kwargs: Any) -> None:
        if (name := _name(args, kwargs)) in opened:
            opened.remove(name)
            session.recorder.stop(name)

    for method, act in (("start", start), ("stop", stop)):
        call.patches.set(type(profiler), method, session.observe(getattr(type(profiler), method), act, session.stop))


def _name(args: Any, kwargs: Any) -> Any:
    return args[1] if len(args) > 1 else kwargs.get("action_name")


def _mentions_profiler(code: CodeType) -> bool:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return any("profile" in name for name in code.co_names) or any(map(_mentions_profiler, inner))


def _is_users_call() -> bool:
    """Directly, or through `with profiler.profile(...)`."""
    frame = inspect.currentframe()
    while frame is not None and (
        frame.f_code.co_filename.startswith((WATCHER_FOLDER, contextlib.__file__)) or frame.f_code.co_name == "profile"
    ):
        frame = frame.f_back
    return frame is not None and is_users(frame.f_code.co_filename)
