"""Finds what a setting may be a copy of. A copy that is kept only for the record is not meant to have an effect."""

import ast
from collections.abc import Collection, Iterator

from conformance.watching.gauges.program import Program, name_of
from conformance.watching.gauges.syntax import called_name
from conformance.watching.measures.given import Holder, Setting


def originals_of(program: Program, setting: Setting, lacking: Collection[str]) -> Iterator[ast.expr]:
    """Yield the expressions that are given the setting's name, except in the classes that are `lacking` its value."""
    if setting.holder is Holder.CONSTANT:
        return
    if setting.holder is Holder.ARGUMENT:
        yield from _arguments(program, setting)
        return
    for node in program.named(setting.name):
        parent = program.parent(node)
        if isinstance(node, ast.keyword) and parent is not None:
            makes_a_holder = called_name(parent).endswith(("dict", "Namespace", "Config", setting.path[0]))
            if makes_a_holder:
                yield node.value
        elif isinstance(parent, ast.Dict):
            yield from (value for key, value in zip(parent.keys, parent.values, strict=True) if key is node)
        elif isinstance(node, ast.Attribute | ast.Constant):
            target = parent if isinstance(node, ast.Constant) and isinstance(parent, ast.Subscript) else node
            is_own = isinstance(node, ast.Attribute) and name_of(node.value) == "self"
            if not (is_own and any(name_of(outer) in lacking for outer in program.around(node))):
                yield from _assigned_to(program, target)


def _assigned_to(program: Program, target: ast.AST) -> Iterator[ast.expr]:
    if not isinstance(getattr(target, "ctx", None), ast.Store):
        return
    parent = program.parent(target)
    line = program.parent(parent) if isinstance(parent, ast.Tuple) else parent
    if not isinstance(line, ast.Assign | ast.AnnAssign) or line.value is None:
        return
    if isinstance(parent, ast.Tuple) and isinstance(line.value, ast.Tuple):
        yield from (value for item, value in zip(parent.elts, line.value.elts, strict=False) if item is target)
    else:
        yield line.value


def _arguments(program: Program, setting: Setting) -> Iterator[ast.expr]:
    for function in program.named(setting.path[0]):
        if isinstance(function, ast.FunctionDef):
            names = [parameter.arg for parameter in function.args.args if parameter.arg != "self"]
            for call in program.calls_of(function.name):
                given = [*zip(names, call.args, strict=False), *((word.arg, word.value) for word in call.keywords)]
                yield from (value for name, value in given if name == setting.name)
