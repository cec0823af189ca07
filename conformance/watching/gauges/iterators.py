"""Finds, in a function's source, a second loop over parameters or batches that can be run through only once."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from conformance.watching.gauges.syntax import called_name, nodes_in

GENERATORS = frozenset({"parameters", "named_parameters"})
ITERATORS = frozenset({"iter", "enumerate", "zip", "map"})
_HANDING_ON = ("enumerate", "tqdm", "zip")
_ONLY_LOOKING = ("isinstance", "type", "print", "is_tensor", "next", "iter", "filter")


class _Use(NamedTuple):
    line: int
    is_a_loop: bool
    """Whether it is a `for` over the variable, and no call that is handed it."""
    branches: frozenset[tuple[int, str]]
    loops: frozenset[int]
    """The lines of those around it."""


def is_generator(value: ast.AST) -> bool:
    if isinstance(value, ast.Call) and called_name(value) == "filter" and value.args:
        return is_generator(value.args[-1])
    return isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute) and value.func.attr in GENERATORS


def spent_variables(scope: ast.AST) -> Iterator[tuple[str, int]]:
    """Yield each variable that is given such a generator, with the line of a loop that finds it empty."""
    for node in nodes_in(ast.iter_child_nodes(scope)):
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name) and is_generator(node.value):
            name = node.targets[0].id
            if _bindings(scope, name) == 1 and (line := _line_of_second_loop(scope, name, node.lineno)):
                yield name, line


def spent_iterators(scope: ast.AST, made_at: int) -> Iterator[tuple[str, int]]:
    """Yield a variable that this line gives an iterator, with the line of a loop that draws from it in each round."""
    nodes = list(nodes_in(ast.iter_child_nodes(scope)))
    made = [node for node in nodes if isinstance(node, ast.Assign) and node.lineno == made_at]
    loops = [node for node in nodes if isinstance(node, ast.For | ast.While) and node.lineno > made_at]
    for assignment in made:
        name = ast.unparse(assignment.targets[0])
        if called_name(assignment.value) not in ITERATORS or _bindings(scope, name) != 1:
            continue
        for inner in (node for outer in loops for node in nodes_in(outer.body) if isinstance(node, ast.For)):
            ends_early = any(isinstance(node, ast.Break | ast.Return) for node in nodes_in(inner.body))
            if _draws_from(inner.iter, name) and not ends_early:
                yield name, inner.lineno
                return


def _draws_from(looped: ast.AST, name: str) -> bool:
    if isinstance(looped, ast.Call) and called_name(looped) in _HANDING_ON:
        return any(_draws_from(argument, name) for argument in looped.args)
    return ast.unparse(looped) == name


def spent_arguments(call: ast.Call, function: ast.FunctionDef) -> Iterator[tuple[str, int]]:
    """Likewise for the parameters of a function that this call gives one."""
    names = [parameter.arg for parameter in function.args.args if parameter.arg != "self"]
    given = [*zip(names, call.args, strict=False), *((keyword.arg, keyword.value) for keyword in call.keywords)]
    for name, value in given:
        if name is None or not is_generator(value) or _bindings(function, name):
            continue
        if line := _line_of_second_loop(function, name, function.lineno):
            yield name, line


def _bindings(scope: ast.AST, name: str) -> int:
    """Count the assignments, except those that put a single tensor in a list."""
    nodes = list(nodes_in(ast.iter_child_nodes(scope)))
    stores = sum(isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store) for node in nodes)
    return stores - sum(isinstance(node, ast.Assign) and ast.unparse(node) == f"{name} = [{name}]" for node in nodes)


def _line_of_second_loop(scope: ast.AST, name: str, made_at: int) -> int:
    around = [node for node in nodes_in(ast.iter_child_nodes(scope)) if isinstance(node, ast.For | ast.While)]
    renewing = {loop.lineno for loop in around if loop.lineno <= made_at <= (loop.end_lineno or 0)}
    uses = sorted(_uses(scope, name, frozenset(), frozenset()), key=lambda use: use.line)
    for index, use in enumerate(uses):
        follows_another = any(earlier.branches <= use.branches for earlier in uses[:index])
        if use.is_a_loop and (follows_another or use.loops - renewing):
            return use.line
    return 0


def _uses(node: ast.AST, name: str, branches: frozenset[tuple[int, str]], loops: frozenset[int]) -> Iterator[_Use]:
    for field, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.Name) and child.id == name:
                is_handed_on = field == "args" and called_name(node) not in _ONLY_LOOKING
                if field == "iter" or is_handed_on:
                    yield _Use(child.lineno, field == "iter", branches, loops)
            elif isinstance(child, ast.AST) and not isinstance(child, ast.FunctionDef | ast.ClassDef | ast.Lambda):
                line = getattr(node, "lineno", 0)
                is_branch = isinstance(node, ast.If | ast.IfExp) and field != "test"
                is_body = isinstance(node, ast.For | ast.While) and field == "body"
                inner_branches = branches | {(line, field)} if is_branch else branches
                yield from _uses(child, name, inner_branches, loops | {line} if is_body else loops)
