"""Tells whether a piece of the source runs only after a choice, such as that of an optimizer or of a second stage."""

import ast
import re

from conformance.watching.gauges.program import Function, Program, name_of

_CHOICE = re.compile(
    r"(?i)(^|_)(use|is|has|do|with|no|enabled?|debug|smoke|dry|fast|quick|tiny|test|cuda|gpu|cpu|resumed?|distributed)(_|$)"
)
_HOOK = re.compile(r"forward|setup|main|configure_\w+|\w+_(dataloader|step)|on_\w+|__\w+__")
"""A library or a dispatcher calls these."""
_DEPTH = 8


def depends_on_a_choice(program: Program, node: ast.AST, own: frozenset[str], depth: int = _DEPTH) -> bool:
    """Return whether a node may be left out on purpose. A test of just the names in `own` is no choice."""
    inner = node
    for outer in program.around(node):
        if isinstance(outer, ast.If | ast.IfExp) and inner is not outer.test and _chooses(program, outer.test, own):
            return True
        if isinstance(outer, ast.match_case | ast.ExceptHandler | ast.Lambda):
            return True
        if isinstance(outer, Function):
            return _may_be_skipped(program, outer, inner, own) or _may_not_be_called(program, outer, own, depth)
        inner = outer
    return False


def _may_be_skipped(program: Program, function: Function, statement: ast.AST, own: frozenset[str]) -> bool:
    """Return whether a function may return by choice before one of its statements."""
    for earlier in function.body if isinstance(function.body, list) else ():
        if earlier is statement:
            break
        returns = isinstance(earlier, ast.If) and any(isinstance(node, ast.Return) for node in ast.walk(earlier))
        if returns and isinstance(earlier, ast.If) and _chooses(program, earlier.test, own):
            return True
    return False


def _may_not_be_called(program: Program, function: Function, own: frozenset[str], depth: int) -> bool:
    name = name_of(function)
    kind = program.parent(function)
    calls = [] if name in ("__init__", "forward") else program.calls_of(name)
    if not depth or (not calls and _HOOK.fullmatch(name) is None):
        return True
    if isinstance(kind, ast.ClassDef):
        made = program.calls_of(kind.name)
        if not made:
            return True
        calls += made
    return any(depends_on_a_choice(program, call, own, depth - 1) for call in calls)


def _chooses(program: Program, test: ast.expr, own: frozenset[str]) -> bool:
    """Return whether a condition asks a setting or the machine, and not merely a flag that was worked out."""
    if isinstance(test, ast.BoolOp):
        return any(_chooses(program, value, own) for value in test.values)
    if isinstance(test, ast.UnaryOp):
        return _chooses(program, test.operand, own)
    subject = test.left if isinstance(test, ast.Compare) else test
    name = name_of(subject.slice if isinstance(subject, ast.Subscript) else subject)
    if name in own or name == "__name__":
        return False
    if not isinstance(test, ast.Name) or _CHOICE.search(name):
        return True
    bindings = [program.parent(node) for node in program.named(name) if _binds(node)]
    return not bindings or not all(isinstance(getattr(node, "value", None), ast.Compare) for node in bindings)


def _binds(node: ast.AST) -> bool:
    return isinstance(node, ast.arg) or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
