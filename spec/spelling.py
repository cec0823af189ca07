"""Finds what a misspelt name was meant to be."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from types import FunctionType, MethodType
from typing import Any

_SYNONYMS = {"val": "validation", "valid": "validation", "begin": "start"}
_MOST_WRAPPERS = 16


def closest(word: str, known: Iterable[str], *, count: int = 1, cutoff: float = 0.6) -> list[str]:
    """Return up to `count` of the `known` names that are at least `cutoff` alike to `word`, the likeliest first."""
    return difflib.get_close_matches(word, known, count, cutoff)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence to add to a message, with its leading space, or nothing if no name is close."""
    return "".join(f" Did you mean {name!r}?" for name in closest(word, known))


def meant_hook(name: str, hooks: Collection[str], methods: Mapping[str, object]) -> str | None:
    """Return the hook that a method was probably meant to be, or `None` if it looks like a helper.

    `methods` are all those that the user has given the method's object, by name.
    """
    if name.startswith("_") or any(name in _names_used_by(methods[other]) for other in methods.keys() - {name}):
        return None
    is_event = name.startswith("on_")
    by_spelling = {_respelt(hook): hook for hook in hooks}
    close = closest(_respelt(name), by_spelling, cutoff=0.8 if is_event else 0.86)
    if not close:
        return None
    hook = by_spelling[close[0]]
    # Such as `backward_G`, or `train_step` beside `training_step`.
    is_helper = name.startswith(f"{hook}_") or (hook in methods and not is_event)
    return None if is_helper else hook


def _respelt(name: str) -> str:
    return "_".join(_SYNONYMS.get(word, word) for word in name.split("_"))


def _names_used_by(method: Any) -> tuple[str, ...]:
    """Return the names in a method's code. Only Python's own kinds of function are asked, so no user's code runs."""
    for _ in range(_MOST_WRAPPERS):
        if type(method) in (MethodType, staticmethod, classmethod):
            method = method.__func__
        elif type(method) is FunctionType and "__wrapped__" in vars(method):
            method = vars(method)["__wrapped__"]
    return method.__code__.co_names if type(method) is FunctionType else ()
