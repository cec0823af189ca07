"""Reads from its source whether a loop computes with what the last batch of an earlier training loop has left."""

import ast
from collections.abc import Iterator
from typing import TypeGuard

from conformance.watching.gauges.loop import LOOPS, Loop, is_training_loop
from conformance.watching.gauges.syntax import called_name, names_in, nodes_in
from conformance.watching.gauges.variables import COLLECTING


def leftovers_in(loop: Loop) -> Iterator[tuple[str, int]]:
    """Yield each variable that the loop reads, and that only an earlier loop's batches have set, with the line."""
    own = names_in(loop.statement, context=ast.Store)
    own |= {node.arg for node in loop.everywhere if isinstance(node, ast.arg)}
    only_measured = {node.value for node in loop.inside if _is_a_size(node)}
    read = [node for node in loop.inside if isinstance(node, ast.Name) and node not in only_measured]
    for earlier in _training_loops_before(loop):
        within = set(nodes_in([earlier]))
        elsewhere = [node for node in loop.everywhere if node not in within and isinstance(node, ast.Name)]
        stale = _from_the_batch(earlier) - own - names_in(*elsewhere, context=ast.Store)
        for name in read:
            if name.id in stale and _computes_with(loop, name):
                yield name.id, name.lineno


def _training_loops_before(loop: Loop) -> Iterator[ast.For]:
    """Yield those that have no other loop inside, so run over batches."""
    for node in loop.everywhere:
        if not isinstance(node, ast.For) or (node.end_lineno or 0) >= loop.statement.lineno:
            continue
        if is_training_loop(node) and not any(isinstance(inner, LOOPS) for inner in nodes_in(node.body)):
            yield node


def _from_the_batch(loop: ast.For) -> set[str]:
    """Return the names of a loop's batch, and of what its body computes from the batch's values."""
    if called_name(loop.iter) == "range":
        return set()
    target = loop.target
    if "enumerate" in names_in(loop.iter) and isinstance(target, ast.Tuple):
        target = target.elts[-1]
    names = names_in(target, context=ast.Store)
    for node in nodes_in(loop.body):
        if not isinstance(node, ast.Assign) or names.isdisjoint(names_in(node.value)):
            continue
        if not any(called_name(part) == "len" or _is_a_size(part) for part in nodes_in([node.value])):
            names |= names_in(*node.targets, context=ast.Store)
    return names


def _computes_with(loop: Loop, name: ast.Name) -> bool:
    """Return whether this use of a variable goes into a value that is kept, other than a text or a table to log."""
    values: list[ast.AST] = [node.value for node in loop.inside if isinstance(node, ast.Assign | ast.AugAssign)]
    values += [node for node in loop.inside if called_name(node) in COLLECTING]
    return any(name in nodes_in([value]) for value in values if not isinstance(value, ast.JoinedStr | ast.Dict))


def _is_a_size(node: ast.AST) -> TypeGuard[ast.Attribute]:
    """Return whether this asks for something that all batches have in common."""
    return isinstance(node, ast.Attribute) and node.attr in ("size", "shape", "device", "dtype")
