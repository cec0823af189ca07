"""Replaces attributes for a while."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from spec.profiling.places import WRAPPER_FILE

_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []

    def set(self, target: Any, name: str, value: Any) -> None:
        self.on_undo(partial(_put_back, target, name, vars(target).get(name, _ABSENT), value))
        setattr(target, name, value)

    def on_undo(self, act: Callable[[], None]) -> None:
        self._undo.append(act)

    def undo(self) -> None:
        """Take back each change, the latest first."""
        while self._undo:
            self._undo.pop()()


def _put_back(target: Any, name: str, before: Any, value: Any) -> None:
    """Restore an attribute, unless someone has replaced it since: that would drop their replacement."""
    if vars(target).get(name) is value:
        delattr(target, name) if before is _ABSENT else setattr(target, name, before)


class SharedPatch:
    """Is in place while anyone needs it. A watched run may have a profiler too."""

    def __init__(self, apply: Callable[[Patches, Any], None]) -> None:
        self._apply = apply
        self._patches = Patches()
        self._users = 0

    def acquire(self, library: Any) -> None:
        if not self._users:
            self._apply(self._patches, library)
        self._users += 1

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            self._patches.undo()


def looking_like(function: Any, wrapper: Any) -> Any:
    """As `functools.wraps`. Lightning looks through one wrapper only, so this one adds no level."""
    wraps(function)(wrapper)
    wrapper.__wrapped__ = getattr(function, "__wrapped__", function)
    return wrapper


def hidden_from_warnings(wrapper: Any) -> Any:
    """Return a wrapper whose frame does not count in the `stacklevel` of a warning from inside it."""
    wrapper.__code__ = wrapper.__code__.replace(co_filename=WRAPPER_FILE)
    return wrapper
