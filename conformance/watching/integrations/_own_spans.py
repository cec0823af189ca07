"""Gives a row to each span that the user's code opens on a trainer's profiler."""

import contextlib
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any

from conformance.watching.integrations._hooks import HookedCall
from conformance.watching.runtime.guard import Arguments, Keywords
from conformance.watching.runtime.patching import argument
from conformance.watching.runtime.places import programs_frames
from conformance.watching.runtime.static import bases_of, body_of, code_of
from spec.profiling.places import is_users


def attach(call: HookedCall, profiler: Any, hosts: Iterable[Any]) -> None:
    """Give the user's own spans their rows, for the length of the call.

    The trainer opens dozens of spans in a step, so they are looked at only if one of `hosts` mentions a profiler.
    """
    classes = {id(base): base for host in hosts for base in bases_of(type(host))}
    members = (member for kind in classes.values() for member in body_of(kind).values())
    codes = (code_of(member) for member in members if type(member) is FunctionType)
    if not any(code and is_users(code.co_filename) and _mentions_profiler(code) for code in codes):
        return
    context = call.context
    opened: list[str] = []

    def start(args: Arguments, kwargs: Keywords) -> None:
        name = argument(args, kwargs, 1, "action_name")
        if context.position.call is call and type(name) is str and _is_users_call():
            opened.append(name)
            context.spans.recorder.start(name)

    def stop(args: Arguments, kwargs: Keywords) -> None:
        name = argument(args, kwargs, 1, "action_name")
        if type(name) is str and name in opened:
            opened.remove(name)
            context.spans.recorder.stop(name)

    call.patcher.wrap(type(profiler), "start", start)
    call.patcher.wrap(type(profiler), "stop", stop)


def _mentions_profiler(code: CodeType) -> bool:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return any("profile" in name for name in code.co_names) or any(map(_mentions_profiler, inner))


def _is_users_call() -> bool:
    """Return whether the user has made the call, directly or through `with profiler.profile(...)`."""
    for frame in programs_frames():
        if frame.f_code.co_filename != contextlib.__file__ and frame.f_code.co_name != "profile":
            return is_users(frame.f_code.co_filename)
    return False
