"""Reads from the user's running code what it does after the call that is being observed."""

import dis
import inspect
import re
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FunctionType

from spec.profiling.places import is_users, users_frame

_GRADIENTS = re.compile(r"(?i)(^|_)grad(ient)?s?(_|$)")
_NO_COPY = re.compile(r"(?i)accum|scal|requires|enable|no_grad|zero_grad|clip_grad")
_NEXT_CALLS = ("zero_grad", "step", "backward")
_NAMING = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_NAME")
_HIGH_LIMIT = 1e6


def gradients_are_read_next() -> bool:
    """Return whether the code reads gradients before it clears, steps or adds more.

    It may name them, as in `p.grad` or `store_grad`, or clip them to no limit for their norm.
    """
    frame = users_frame(inspect.currentframe())
    return frame is not None and _speak_of_gradients(_names_ahead(frame.f_code, frame.f_lasti))


def a_helper_reads_gradients_next() -> bool:
    """Return whether the code calls a function of the user's that reads them, if only for a log."""
    frame = users_frame(inspect.currentframe())
    if frame is None:
        return False
    found = map(frame.f_globals.get, _names_ahead(frame.f_code, frame.f_lasti))
    helpers = (value.__code__ for value in found if type(value) is FunctionType)
    return any(is_users(code.co_filename) and _speak_of_gradients(_names_ahead(code, -1)) for code in helpers)


@lru_cache(maxsize=64)
def _speak_of_gradients(names: tuple[str, ...]) -> bool:
    if "clip_grad_norm_" in names and "inf" in names:
        return True
    return any(_GRADIENTS.search(name) and not _NO_COPY.search(name) for name in names)


@lru_cache(maxsize=64)
def _names_ahead(code: CodeType, after: int) -> tuple[str, ...]:
    """Return the names that code reads after an offset, up to its next call of torch's. A huge number gives "inf"."""
    names: list[str] = []
    for instruction in dis.get_instructions(code):
        value = instruction.argval
        if instruction.offset <= after:
            continue
        if type(value) is CodeType:  # A comprehension.
            names += value.co_names
        elif instruction.opname in _NAMING and type(value) is str:
            names.append(value)
        elif instruction.opname == "LOAD_CONST" and _is_huge(value):
            names.append("inf")
    return tuple(takewhile(lambda name: name not in _NEXT_CALLS, names))


def _is_huge(value: object) -> bool:
    return value == "inf" or (isinstance(value, int | float) and value >= _HIGH_LIMIT)
