"""Lets a default hook say which other hooks it calls, so that a chain of defaults can be skipped as a whole."""

from collections.abc import Callable
from typing import TypeVar

_Method = TypeVar("_Method", bound=Callable[..., object])
_CALLS: dict[object, tuple[str, ...]] = {}


def default_calls(*keys: str) -> Callable[[_Method], _Method]:
    """Marks a default that does nothing of note but call the hooks of those keys, in that order."""

    def mark(method: _Method) -> _Method:
        _CALLS[method] = keys
        return method

    return mark


def called_by(default: object) -> tuple[str, ...]:
    return _CALLS.get(default, ())
