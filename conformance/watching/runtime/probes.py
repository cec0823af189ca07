"""Tells from the user's running code whether a model is only tried out, so that none of its result's values matter."""

import dis
import inspect
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import NamedTuple

from spec.profiling.places import users_frame
from spec.profiling.statements import statements_of

_LAYOUT = frozenset({"shape", "size", "ndim", "dim", "dtype", "device"})
_MAKERS = frozenset({".randn", ".rand", ".randint", ".randn_like", ".rand_like", ".zeros", ".ones", ".empty"})


class _Step(NamedTuple):
    """One thing that an instruction does. From Python 3.13 on, an instruction may load or store two variables."""

    operation: str
    name: str = ""

    @property
    def asks_for_layout(self) -> bool:
        return self.operation in ("LOAD_ATTR", "LOAD_METHOD") and self.name in _LAYOUT

    def reads(self, variable: str) -> bool:
        return self.name == variable and self.operation in ("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL")


def is_probe() -> bool:
    """Return whether the result of the call that is about to begin is asked only for its shape.

    One that is not used at all counts too, if the input is made up.
    """
    frame = users_frame(inspect.currentframe())
    return frame is not None and _is_probe(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=64)
def _is_probe(code: CodeType, offset: int) -> bool:
    later = list(_steps_after(code, offset))
    uses = _uses_of_result(later)
    if not all(use.asks_for_layout for use in uses):
        return False
    if _has_made_up_input(code, offset):
        return True
    # Code that stands before the call may run after it, in a loop or as a function.
    everywhere = pairwise(_steps_after(code, -1))
    readings = [following for step, following in everywhere if uses and step.reads(later[0].name)]
    return bool(uses) and (later[0].asks_for_layout or all(use.asks_for_layout for use in readings))


def _uses_of_result(steps: list[_Step]) -> list[_Step]:
    """Return the step that follows the call, or if that sets a variable, the one that follows each reading of it."""
    if not steps or steps[0].operation == "POP_TOP":
        return []
    first = steps[0]
    if first.operation not in ("STORE_FAST", "STORE_NAME"):
        return [first]
    uses = []
    has_branched = False
    for step, following in pairwise(steps[1:]):
        has_branched |= "JUMP" in step.operation or step.operation == "FOR_ITER"
        if step == first and not has_branched:  # The variable has another value from here on.
            break
        if step.reads(first.name):
            uses.append(following)
    return uses


def _steps_after(code: CodeType, offset: int) -> Iterator[_Step]:
    for instruction in dis.get_instructions(code):
        value = instruction.argval
        words = instruction.opname.split("_")
        if instruction.offset <= offset or instruction.opname == "EXTENDED_ARG":
            continue
        if type(value) is CodeType:  # A comprehension or a function, which may do anything with a global variable.
            yield from (_Step("LOAD_GLOBAL", name) for name in value.co_names)
        elif "FAST" in words:
            verbs = [word for word in words if word in ("LOAD", "STORE", "DELETE")]
            names = value if type(value) is tuple else (value,)
            yield from (_Step(f"{verb}_FAST", name) for verb, name in zip(verbs, names, strict=False))
        else:
            yield _Step(instruction.opname, value if type(value) is str else "")


def _has_made_up_input(code: CodeType, offset: int) -> bool:
    """Return whether a call's arguments, or the statements that last set them, name a function such as `randn`."""
    statements = statements_of(code)
    arguments = statements.arguments_at(offset)
    earlier = [statement for statement in statements.all if statement.offsets.stop <= offset]
    sources = {name: statement.uses for statement in earlier for name in statement.assigns & arguments}
    return not _MAKERS.isdisjoint(arguments.union(*sources.values()))
