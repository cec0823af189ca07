"""Finds in the source the layers whose weights the program sets to values of its own, such as a filter's."""

import ast
import re

from conformance.watching.gauges.program import Program, name_of
from conformance.watching.gauges.syntax import called_name

_SETTING = r"\.weight(\.data)?(\s*=[^=]|\.copy_\()"
_INITIALIZING = re.compile(
    r"(?i)(rand|empty|zeros|ones|full)\w*|\w*(norm|uniform|orthogonal|xavier|kaiming|glorot|init)\w*"
)


def preset_layers(program: Program) -> frozenset[str]:
    """Return the last names of what stands before `.weight`, where that is given values which are no mere start."""
    if not program.has(_SETTING):
        return frozenset()
    weights = [node for node in program.named("weight") if isinstance(node, ast.Attribute)]
    return frozenset(name_of(weight.value) for weight in weights if _is_preset(program, weight)) - {""}


def _is_preset(program: Program, weight: ast.Attribute) -> bool:
    target: ast.AST = weight
    for outer in program.around(weight):
        if isinstance(outer, ast.Assign):
            return target in outer.targets and _is_made_by_hand(outer.value)
        if isinstance(outer, ast.Call):
            return outer.func is target and called_name(outer) == "copy_" and all(map(_is_made_by_hand, outer.args))
        if name_of(outer) not in ("data", "copy_"):
            return False
        target = outer
    return False


def _is_made_by_hand(value: ast.expr) -> bool:
    """Return whether a value is neither an initialization nor another weight, which is tied and meant to learn."""
    names = [name_of(node) for node in ast.walk(value)]
    return not any(name == "weight" or _INITIALIZING.fullmatch(name) for name in names)
