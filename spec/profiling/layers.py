"""Names the layer that a stack is in, without calling any method of a module or of its class."""

import re
import sys
from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any, NamedTuple

from spec.profiling.places import without_collection

_MODULE_CALL = "Module._call_impl"
_CHILDREN = "_modules"
_MOST_SEARCHED = 1000
_NUMBER = re.compile(r"(\d+)")
_name_of = vars(type)["__name__"].__get__


class Layer(NamedTuple):
    """A module, within the outermost one that was called."""

    path: str
    """The outermost module's class, and then the names as in `named_modules`: `GPT.blocks.0.attention`."""
    kind: str

    def __str__(self) -> str:
        return self.path if self.kind in ("", self.path) else f"{self.path} ({self.kind})"

    @property
    def family(self) -> "Layer":
        """What this layer has in common with those at the same place in other blocks."""
        return Layer(_NUMBER.sub("*", self.path), self.kind)


def is_module_call(code: CodeType) -> bool:
    """Return whether this is the method of torch's through which a module's `forward` is called."""
    return code.co_qualname == _MODULE_CALL


def layer_of(module_calls: Sequence[FrameType]) -> Layer | None:
    """Return the innermost layer, given the frames of that method from the innermost outwards."""
    base = getattr(sys.modules.get("torch.nn"), "Module", None)
    modules = [_variables_of(frame).get("self") for frame in reversed(module_calls)]
    if base is None or not all(_is_a(module, base) for module in modules):
        return None
    names = [_path_to(inner, outer, base) for outer, inner in pairwise(modules) if inner is not outer]
    return Layer(".".join([_name_of(type(modules[0])), *names]), _name_of(type(modules[-1])))


def common_layer(family: Sequence[Layer]) -> Layer:
    """Return one name for layers of one family, with `*` for each number in which they differ."""
    pieces = zip(*(_NUMBER.split(layer.path) for layer in family), strict=False)
    return Layer("".join(piece[0] if len(set(piece)) == 1 else "*" for piece in pieces), family[0].kind)


def _is_a(value: object, base: type) -> bool:
    """As `isinstance`, which could ask the value for its `__class__`."""
    return type.__subclasscheck__(base, type(value))


def _path_to(inner: Any, outer: Any, base: type) -> str:
    """Return a module's path in its caller, through containers that are never called. Else return its class."""
    settings_of = vars(base)["__dict__"].__get__
    waiting = deque([("", outer)])
    for _ in range(_MOST_SEARCHED):
        if not waiting:
            break
        prefix, module = waiting.popleft()
        children: Any = dict.get(settings_of(module), _CHILDREN)
        if not _is_a(children, dict):
            continue
        named = list(dict.items(children))
        for name, child in named:
            if child is inner and type(name) is str:
                return prefix + name
        waiting += [(f"{prefix}{name}.", child) for name, child in named if type(name) is str and _is_a(child, base)]
    return str(_name_of(type(inner)))


def _variables_of(frame: FrameType) -> Any:
    return without_collection(partial(getattr, frame, "f_locals"))
