"""Reads from the program's source which variable ends its training loop, and how far that has to go."""

import ast
import linecache
from collections.abc import Iterator
from functools import cache
from types import FrameType

from conformance.rehearsing.messages import Counter
from conformance.watching.runtime.places import programs_frames
from spec.profiling.places import is_users, place

_HARMLESS = (ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.BinOp, ast.operator, ast.Load)
"""An expression that is made of these can be evaluated again."""
_Loop = ast.For | ast.While


def find_counter() -> Counter | None:
    """Return the counter of the outermost loop of the user's that is running, if it is a plain one."""
    for frame in reversed(list(programs_frames())):
        if is_users(frame.f_code.co_filename) and (loop := _outermost_loop(frame)) is not None:
            return _counter_of(loop, frame)
    return None


@cache
def _parsed(filename: str) -> ast.AST:
    try:
        return ast.parse("".join(linecache.getlines(filename)))
    except SyntaxError:
        return ast.Module([], [])


def _outermost_loop(frame: FrameType) -> _Loop | None:
    around = [
        node
        for node in ast.walk(_parsed(frame.f_code.co_filename))
        if isinstance(node, ast.For | ast.While)
        if frame.f_code.co_firstlineno <= node.lineno <= frame.f_lineno <= (node.end_lineno or 0)
    ]
    return min(around, key=lambda node: node.lineno, default=None)


def _counter_of(loop: _Loop, frame: FrameType) -> Counter | None:
    """Return the first of the loop's variables whose value and bound are both known."""
    has_exit = any(isinstance(node, ast.Break | ast.Return) for node in ast.walk(loop))
    for variable, bound in _limits(loop):
        value = _evaluate(variable, frame)
        limit = _evaluate(bound, frame)
        if limit is None and _has_start(loop):
            limit = 0
        if value is not None and limit is not None:
            return Counter(
                name=ast.unparse(variable),
                value=value,
                remaining=limit - value,
                place=place(frame.f_code.co_filename, loop.lineno),
                may_end_otherwise=has_exit and isinstance(loop, ast.For),
            )
    return None


def _calls(loop: ast.For, ending: str) -> list[ast.Call]:
    """Return the calls with arguments in a loop's heading, of the functions whose names end like this."""
    calls = (node for node in ast.walk(loop.iter) if isinstance(node, ast.Call))
    return [call for call in calls if call.args and ast.unparse(call.func).endswith(ending)]


def _has_start(loop: _Loop) -> bool:
    """Return whether a loop says where it begins, so that its variable is the job's position."""
    return isinstance(loop, ast.For) and any(len(call.args) > 1 for call in _calls(loop, "range"))


def _limits(loop: _Loop) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Yield each variable that may end the loop, with its bound."""
    if isinstance(loop, ast.For):
        for call in _calls(loop, "range"):
            yield loop.target, call.args[min(1, len(call.args) - 1)]
        for _ in _calls(loop, "count"):
            yield loop.target, ast.Constant(0)
        return
    tests = [loop.test]
    if isinstance(loop.test, ast.Constant):
        branches = (node for node in ast.walk(loop) if isinstance(node, ast.If))
        tests = [branch.test for branch in branches if any(isinstance(line, ast.Break) for line in branch.body)]
    for test in tests[:1]:
        if isinstance(test, ast.Compare):
            yield test.left, test.comparators[0]


def _evaluate(expression: ast.expr, frame: FrameType) -> int | None:
    """Return an expression's value in the frame, if it has no call in it and gives an `int`."""
    source = ast.parse(ast.unparse(expression), mode="eval")
    if not all(isinstance(node, _HARMLESS) for node in ast.walk(source.body)):
        return None
    try:
        value = eval(compile(source, "<loop>", "eval"), frame.f_globals, dict(frame.f_locals))
    except Exception:  # A property of the user's can raise anything.
        return None
    return value if type(value) is int else None
