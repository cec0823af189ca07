"""Says what one statement of the user's source does to a variable."""

import ast
from typing import TypeGuard

from conformance.watching.gauges.syntax import called_name, names_in, receiver_of

COLLECTING = ("append", "extend", "update")
CONVERTING = ("item", "detach", "cpu", "float", "double", "numpy", "int", "long")
"""Calls that change only a value's type or its device."""
_RESETTING = ("zero_", "fill_", "reset", "clear")


def changed_name(node: ast.AST) -> str:
    """Return the variable that a statement assigns, or that a call collects a value in."""
    target: ast.expr | None = None
    if isinstance(node, ast.AugAssign):
        target = node.target
    elif isinstance(node, ast.Assign):
        target = node.targets[0]
    elif called_name(node) in COLLECTING:
        target = receiver_of(node)
    return target.id if isinstance(target, ast.Name) else ""


def starts_anew(node: ast.AST, name: str) -> bool:
    """Return whether a statement drops what a variable holds, as `total = 0` and `total.zero_()` do."""
    if isinstance(node, ast.Delete):
        return any(name in ast.unparse(target) for target in node.targets)
    if called_name(node) in _RESETTING and (receiver := receiver_of(node)) is not None:
        return ast.unparse(bare(receiver)) == name
    if isinstance(node, ast.AugAssign):
        return ast.unparse(node) in (f"{name} -= {name}", f"{name} *= 0", f"{name} *= 0.0")
    if isinstance(node, ast.AnnAssign):
        return ast.unparse(node.target) == name
    if not isinstance(node, ast.Assign):
        return False
    return name in names_in(*node.targets, context=ast.Store) and name not in names_in(node.value)


def term_added(node: ast.AST, name: str) -> ast.expr | None:
    """Return the `term` of `total += term` or `total = total + term`, or the call that collects a value."""
    if changed_name(node) != name:
        return None
    if isinstance(node, ast.Call):
        return node  # What is collected is not judged.
    if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Add):
        return node.value
    if isinstance(node, ast.Assign) and is_operation(node.value, ast.Add) and ast.unparse(node.value.left) == name:
        return node.value.right
    return None


def is_operation(node: ast.AST, operator: type[ast.operator]) -> TypeGuard[ast.BinOp]:
    return isinstance(node, ast.BinOp) and isinstance(node.op, operator)


def bare(value: ast.expr, calls: tuple[str, ...] = CONVERTING) -> ast.expr:
    """Return a value without these calls around it: `loss` for `float(loss.detach())`."""
    while True:
        if isinstance(value, ast.Attribute) and value.attr == "data":
            value = value.value
        elif isinstance(value, ast.Call) and called_name(value) in calls and (receiver_of(value) or value.args):
            value = receiver_of(value) or value.args[0]
        else:
            return value
