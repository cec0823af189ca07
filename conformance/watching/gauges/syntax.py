"""Finds the source of code that is running, as a tree."""

import ast
import linecache
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_MOST_LINES = 10_000


def parse(filename: str, source: str) -> ast.Module | None:
    try:
        # Python warns of a wrong escape in a string each time that it parses one.
        return ast.parse(re.sub(r"\\[^\n]", "__", source), filename)
    except (SyntaxError, ValueError, RecursionError):
        return None


@lru_cache(maxsize=4)
def _functions_of(filename: str, source: str) -> dict[int, ast.AST]:
    """Return a file's functions by their first lines, and the whole of it under 0."""
    tree = parse(filename, source)
    if tree is None:
        return {}
    found: dict[int, ast.AST] = {0: tree}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            found[min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])] = node
    return found


def forget_sources() -> None:
    _functions_of.cache_clear()


def _functions_around(code: CodeType) -> dict[int, ast.AST]:
    lines = linecache.getlines(code.co_filename)
    return {} if len(lines) > _MOST_LINES else _functions_of(code.co_filename, "".join(lines))


def names_defined_beside(code: CodeType) -> set[str]:
    """Return the names of all functions and methods in the file that has this code."""
    return {node.name for node in _functions_around(code).values() if isinstance(node, ast.FunctionDef)}


def reads_key(code: CodeType, key: str) -> bool:
    """Return whether the file that has this code computes with a table's entry under this key."""
    whole = _functions_around(code).get(0)
    products = [node for node in ast.walk(whole) if isinstance(node, ast.BinOp)] if whole else []
    factors = [factor for product in products for factor in (product.left, product.right)]
    keys = [factor.slice for factor in factors if isinstance(factor, ast.Subscript)]
    return any(isinstance(found, ast.Constant) and found.value == key for found in keys)


def takes_slice_of(code: CodeType, attribute: str) -> bool:
    """Return whether this code takes a slice of an attribute of this name."""
    tree = tree_of(code)
    nodes = ast.walk(tree) if tree else ()
    sliced = [node.value for node in nodes if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice)]
    return any(isinstance(value, ast.Attribute) and value.attr == attribute for value in sliced)


def tree_of(code: CodeType) -> ast.AST | None:
    functions = _functions_around(code)
    if code.co_name == "<module>":
        return functions.get(0)
    found = functions.get(code.co_firstlineno)
    return found if isinstance(found, ast.FunctionDef) and found.name == code.co_name else None


def nodes_in(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield these nodes and all inside them in the order of the source, without the functions that they define."""
    waiting = list(roots)[::-1]
    while waiting:
        node = waiting.pop()
        if not isinstance(node, _SCOPES):
            yield node
            waiting += list(ast.iter_child_nodes(node))[::-1]


def names_in(*roots: ast.AST, context: type = ast.Load) -> set[str]:
    return {node.id for node in nodes_in(roots) if isinstance(node, ast.Name) and isinstance(node.ctx, context)}


def called_name(node: ast.AST) -> str:
    """Return the last name of the function or method that a call is of, or an empty text for any other node."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return node.func.attr
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else ""


def receiver_of(node: ast.AST) -> ast.expr | None:
    """Return what a method is called on."""
    return node.func.value if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else None
