"""Tells from the source whether a scheduler or an optimizer that never stepped has been waiting for a condition."""

import ast
import linecache
import re
from itertools import takewhile

from conformance.watching.gauges.program import Function, Program, name_of
from conformance.watching.gauges.syntax import called_name


def steps_on_a_condition(program: Program, made_at: str) -> bool:
    """Return whether a variable that this line sets has a `step` under an `if`, as for every tenth epoch.

    One of Ignite's schedulers steps by being called, mostly as a handler, so any such use counts too.
    """
    if _is_used_as_a_handler(program, made_at):
        return True
    for call in program.calls_of("step"):
        name = name_of(call.func.value) if isinstance(call.func, ast.Attribute) else ""
        around = takewhile(lambda outer: not isinstance(outer, ast.For | ast.While | Function), program.around(call))
        tests = [outer.test for outer in around if isinstance(outer, ast.If)]
        # A test of the variable itself only asks whether there is one.
        if name and any(name not in map(name_of, ast.walk(test)) for test in tests):
            targets = (node for node in program.named(name) if _is_assigned(program, node))
            if made_at in map(program.place_of, targets):
                return True
    return False


def _is_used_as_a_handler(program: Program, made_at: str) -> bool:
    """Return whether the variable that this line sets is called for no result, attached, or asked for its value."""
    file, _, line = made_at.rpartition(":")
    target = re.match(r"\s*(?:\w+\.)*(\w+)\s*=", linecache.getline(file, int(line))) if file else None
    if target is None:
        return False
    if any(isinstance(program.parent(call), ast.Expr | ast.Lambda) for call in program.calls_of(target[1])):
        return True
    users = filter(None, map(program.parent, program.named(target[1])))
    return any(name_of(user) == "get_param" or called_name(user) == "add_event_handler" for user in users)


def _is_assigned(program: Program, node: ast.AST) -> bool:
    statement = program.parent(node)
    return isinstance(statement, ast.Assign) and node in statement.targets
