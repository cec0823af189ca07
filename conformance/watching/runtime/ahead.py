"""Reads from the user's running code what it does after the call that is being observed."""

import dis
import inspect
import re
from functools import lru_cache
from types import CodeType

from spec.profiling.places import users_frame

_GRADIENTS = re.compile(r"(?i)(^|_)grad(ient)?s?(_|$)")
_NO_COPY = re.compile(r"(?i)accum|scal|requires|enable|no_grad")
_NEXT_CALLS = ("zero_grad", "step", "backward")
_NAMING = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_NAME")


def gradients_are_read_next() -> bool:
    """Return whether the code names gradients, as in `p.grad` or `store_grad`, before it clears, steps or adds more."""
    frame = users_frame(inspect.currentframe())
    return frame is not None and _names_gradients(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=64)
def _names_gradients(code: CodeType, after: int) -> bool:
    for instruction in dis.get_instructions(code):
        if instruction.offset <= after:
            continue
        name = instruction.argval
        if type(name) is CodeType and "grad" in name.co_names:  # A comprehension.
            return True
        if instruction.opname in _NAMING and type(name) is str:
            if name in _NEXT_CALLS:
                return False
            if _GRADIENTS.search(name) and not _NO_COPY.search(name):
                return True
    return False
