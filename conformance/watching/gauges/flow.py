"""Follows a setting through the program's source, to where it is used.

Variables are told apart by their function, and attributes and keys only by their names. So it finds too many uses
rather than too few.
"""

import ast
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from conformance.watching.gauges.branches import depends_on_a_choice
from conformance.watching.gauges.copied import originals_of
from conformance.watching.gauges.program import Function, Program, name_of
from conformance.watching.gauges.syntax import called_name
from conformance.watching.measures.given import Holder, Setting, Uses

_SHOWING = re.compile(
    r"p?print|pformat|format|info|debug|warn(ing)?|write|dumps?|safe_dump|save|to_yaml|str|repr|isinstance|hasattr|"
    r"log(_\w+)?|add_(text|scalars?|hparams)|set_(postfix|description)|init|init_trackers|save_hyperparameters"
)
_CONVERTING = ("int", "float", "bool")
_COPYING = ("vars", "dict", "asdict", "copy", "deepcopy", "to_container", "Namespace", "SimpleNamespace", "sorted")
_WHOLE = ("__dict__", "items", "values", "copy", "to_dict", "dict", "model_dump", "_asdict", "_get_kwargs")
_TAKING = ("get", "pop", "getattr", "setdefault")
_PARSING = ("parse_args", "parse_known_args")
_MOST_STEPS = 4000


class _Value(NamedTuple):
    """An expression that has the setting."""

    node: ast.AST
    key: str = ""
    """If it is a table or an object that holds the setting: under which name."""
    is_in_a_branch: bool = False


class Flow:
    """Finds the `uses` of one setting.

    The objects of the classes in `known` were looked at, and only attributes with the names in `holding` had its value.
    """

    def __init__(
        self, program: Program, setting: Setting, known: Collection[str] = (), holding: Collection[str] = ()
    ) -> None:
        self.uses = Uses()
        self._program = program
        self._known = known
        self._holding = holding
        self._names = frozenset({setting.name})
        self._waiting: list[_Value] = []
        self._start(setting)
        for original in originals_of(program, setting, () if setting.name in holding else known):
            self._start_from(original)
        seen: set[_Value] = set()
        while self._waiting and len(seen) < _MOST_STEPS:
            value = self._waiting.pop()
            if value not in seen:
                seen.add(value)
                self._follow(value)
        self.uses.is_computed_with |= bool(self._waiting) or not program.is_whole

    def _start(self, setting: Setting) -> None:
        program = self._program
        name = setting.name
        if setting.holder is Holder.ARGUMENT:
            for function in program.named(setting.path[0]):
                if isinstance(function, ast.FunctionDef):
                    self._enter(function, name, _Value(function))
            return
        reads = list(self._members(name, with_self=setting.holder is not Holder.CONSTANT and self._is_a_field(setting)))
        self.uses.is_read = bool(reads)
        self._waiting += map(_Value, reads)
        if setting.holder is Holder.CONSTANT:
            self._waiting += [_Value(call, name) for call in program.calls_of("globals")]
        elif setting.holder is Holder.OBJECT:
            for kind in program.named(setting.path[0]):
                for function in (program.constructors_of(kind) or ()) if isinstance(kind, ast.ClassDef) else ():
                    self._enter(function, name, _Value(function))
        elif setting.holder is Holder.CONFIGURATION:
            root, *sections = setting.path
            tables = [node for node in program.named(root) if _is_read(node) and not isinstance(node, ast.Constant)]
            for section in sections:
                tables += [node for node in self._members(section, with_self=False) if not isinstance(node, ast.Name)]
            tables += [call for parser in _PARSING for call in program.calls_of(parser)]
            self._waiting += [_Value(table, name) for table in tables]

    def _start_from(self, original: ast.expr) -> None:
        name = name_of(original.slice if isinstance(original, ast.Subscript) else original)
        if isinstance(original, ast.Constant):
            return
        if isinstance(original, ast.IfExp):
            self._start_from(original.body)
            self._start_from(original.orelse)
        elif isinstance(original, ast.Name) and (function := self._program.scope_of(original)) is not None:
            self._enter(function, name, _Value(function))
        elif name:
            is_own = isinstance(original, ast.Attribute) and name_of(original.value) == "self"
            self._waiting += map(_Value, self._members(name, with_self=is_own))
        else:
            self.uses.is_computed_with = True

    def _is_a_field(self, setting: Setting) -> bool:
        """Return whether the holder's own methods may read the setting."""
        if setting.holder is not Holder.CONFIGURATION or setting.name in self._holding:
            return True
        stores = [node for node in self._program.named(setting.name) if isinstance(getattr(node, "ctx", 0), ast.Store)]
        classes = [outer for node in stores for outer in self._program.around(node) if isinstance(outer, ast.ClassDef)]
        return any(kind.name not in self._known for kind in classes)

    def _members(self, name: str, *, with_self: bool) -> Iterator[ast.AST]:
        """Yield the expressions that read an attribute, a key or a global variable of this name."""
        program = self._program
        for node in program.named(name):
            parent = program.parent(node)
            if isinstance(node, ast.alias) and node.asname:
                self.uses.is_computed_with = True
            elif isinstance(node, ast.Constant):
                is_defined = isinstance(parent, ast.Dict) or name_of(parent) == "dest"
                if not is_defined and called_name(parent or node) != "add_argument":
                    yield self._with_lookup(node)
            elif not _is_read(node) and not isinstance(parent, ast.AugAssign):
                continue
            elif isinstance(node, ast.Attribute):
                if with_self or name_of(node.value) != "self":
                    yield node
            elif isinstance(node, ast.Name) and program.scope_of(node) is None:
                yield node

    def _with_lookup(self, node: ast.AST) -> ast.AST:
        """Return `table["key"]` or `table.get("key")` for its key, and any other node as it is."""
        parent = self._program.parent(node)
        if isinstance(node, ast.Constant) and parent is not None:
            return parent if isinstance(parent, ast.Subscript) or called_name(parent) in _TAKING else node
        return node

    def _go_on(self, nodes: Iterator[ast.AST] | list[ast.AST], value: _Value) -> None:
        is_in_a_branch = value.is_in_a_branch or depends_on_a_choice(self._program, value.node, self._names)
        self._waiting += [_Value(node, value.key, is_in_a_branch) for node in nodes]

    def _follow(self, value: _Value) -> None:
        node = value.node
        parent = self._program.parent(node)
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del) and not isinstance(parent, ast.AugAssign):
            return
        match parent:
            case ast.FormattedValue() | ast.Expr() | ast.Assert() | ast.arg() | None:
                pass
            case ast.Call(func=function) if function is node:
                pass  # Something else has the same name.
            case ast.BinOp(op=ast.Mod(), left=ast.Constant(value=str())):
                pass
            case ast.If(test=test) | ast.IfExp(test=test) if test is node:
                self.uses.is_tested |= not value.key
            case ast.UnaryOp(op=ast.Not()):
                self.uses.is_tested |= not value.key
            case ast.Compare(comparators=[ast.Constant(value=None | 0 | 1)]):
                self.uses.is_tested |= not value.key
            case ast.IfExp() | ast.BoolOp():
                self._go_on([parent], value)
            case ast.Assign(targets=targets):
                for target in targets:
                    self._store(target, value)
            case ast.AnnAssign(target=target):
                self._store(target, value)
            case ast.Tuple() | ast.List():
                self._follow_item(parent, value)
            case ast.Dict():
                self._follow_entry(parent, value)
            case ast.Return():
                self._follow_result(value)
            case ast.keyword(arg=keyword):
                self._follow_argument(self._program.parent(parent), keyword, value)
            case ast.Call(args=arguments):
                self._follow_argument(parent, [argument is node for argument in arguments].index(True), value)
            case _ if value.key:
                self._follow_table(parent, value)
            case ast.BinOp(op=ast.Add(), right=ast.Constant(value=1)):
                self._follow_limit(parent, 1)
            case _:
                self.uses.is_computed_with = True

    def _follow_table(self, parent: ast.AST, value: _Value) -> None:
        """Follow what holds the setting. A read by its name is followed from there."""
        if isinstance(parent, ast.Attribute) and parent.attr in _WHOLE:
            outer = self._program.parent(parent)
            self._go_on([outer if isinstance(outer, ast.Call) and outer.func is parent else parent], value)
        elif isinstance(parent, ast.For | ast.comprehension):
            self.uses.is_computed_with |= not self._only_shows(parent)
        elif isinstance(parent, ast.Subscript):
            self.uses.is_computed_with |= not isinstance(parent.slice, ast.Constant) and not self._is_shown(parent)
        elif not isinstance(parent, ast.Attribute | ast.Compare):
            self.uses.is_computed_with = True

    def _only_shows(self, loop: ast.For | ast.comprehension) -> bool:
        if isinstance(loop, ast.comprehension):
            return self._is_shown(loop) or isinstance(getattr(self._program.parent(loop), "elt", 0), ast.JoinedStr)
        return all(isinstance(line, ast.Expr) and _SHOWING.fullmatch(called_name(line.value)) for line in loop.body)

    def _is_shown(self, node: ast.AST) -> bool:
        return any(_SHOWING.fullmatch(called_name(outer)) for outer in self._program.around(node))

    def _store(self, target: ast.AST, value: _Value) -> None:
        program = self._program
        name = name_of(target.slice if isinstance(target, ast.Subscript) else target)
        if isinstance(target, ast.Tuple) and called_name(value.node) in _PARSING:
            self._store(target.elts[0], value)
        elif not name or (isinstance(target, ast.Subscript) and not isinstance(target.slice, ast.Constant)):
            self.uses.is_computed_with = True
        elif isinstance(target, ast.Name) and (function := program.scope_of(target)) is not None:
            self._enter(function, name, value)
        elif isinstance(target, ast.Name) or value.key:
            self._go_on(self._members(name, with_self=True), value)
        elif isinstance(target, ast.Attribute) and name_of(target.value) == "self":
            kind = next((outer for outer in program.around(target) if isinstance(outer, ast.ClassDef)), None)
            if name_of(kind) in self._known and name not in self._holding:
                self._end_in("", value)
            else:
                self._go_on(self._members(name, with_self=True), value)
        else:  # It is put in something else, which may be a library's.
            self.uses.is_computed_with = True

    def _enter(self, function: Function, name: str, value: _Value) -> None:
        """Follow a variable of a function."""
        program = self._program
        reads: list[ast.AST] = []
        for node in program.named(name):
            is_read = _is_read(node) or isinstance(program.parent(node), ast.AugAssign)
            if isinstance(node, ast.Name) and is_read and program.scope_of(node) is function:
                reads.append(node)
        self.uses.is_read |= bool(reads) and not value.key
        called = {called_name(node) for node in ast.walk(function)}
        self.uses.is_computed_with |= "locals" in called
        if "save_hyperparameters" in called:
            reads += self._members(name, with_self=False)
            tables = [node for node in program.named("hparams") if _is_read(node)]
            self._go_on(tables, value._replace(key=value.key or name))
        self._go_on(reads, value)

    def _follow_item(self, sequence: ast.Tuple | ast.List, value: _Value) -> None:
        outer = self._program.parent(sequence)
        targets = outer.targets[0] if isinstance(outer, ast.Assign) else None
        if isinstance(targets, ast.Tuple) and len(targets.elts) == len(sequence.elts):
            self._store(targets.elts[[item is value.node for item in sequence.elts].index(True)], value)
        elif isinstance(outer, ast.keyword | ast.BinOp):
            self._go_on([sequence], value)
        else:
            self.uses.is_computed_with |= not self._is_shown(sequence)

    def _follow_entry(self, table: ast.Dict, value: _Value) -> None:
        keys = [key for key, item in zip(table.keys, table.values, strict=True) if item is value.node]
        if keys == [None]:
            self._go_on([table], value)
        elif keys and isinstance(keys[0], ast.Constant) and name_of(keys[0]):
            self._put_in(table, name_of(keys[0]), value)
        else:
            self.uses.is_computed_with = True

    def _put_in(self, table: ast.AST, key: str, value: _Value) -> None:
        self._go_on(self._members(key, with_self=False), value)
        self._go_on([table], value._replace(key=key))

    def _follow_result(self, value: _Value) -> None:
        calls = self._program.calls_of(name_of(self._program.function_around(value.node)))
        self.uses.is_computed_with |= not calls
        self._go_on(list(calls), value)

    def _follow_argument(self, call: ast.AST | None, position: int | str | None, value: _Value) -> None:
        """Follow an argument that has this place or this keyword. `None` stands for `**`."""
        if not isinstance(call, ast.Call):
            self.uses.is_computed_with = True
            return
        name = called_name(call)
        functions = self._program.functions_called_by(call)
        if name in _COPYING and isinstance(position, str):
            self._put_in(call, position, value)
        elif name in (_COPYING if value.key else _CONVERTING) or (name in _TAKING and not value.key):
            self._go_on([call], value)
        elif name == "getattr":
            self.uses.is_computed_with |= not isinstance(call.args[1], ast.Constant) and not self._is_shown(call)
        elif name == "range" and not value.key:
            self._follow_limit(value.node, 0)
        elif functions:
            for function in functions:
                self._hand_to(function, call, position, value)
        elif name == "save_hyperparameters" and value.key:
            self._go_on([node for node in self._program.named("hparams") if _is_read(node)], value)
        elif not _SHOWING.fullmatch(name):
            self._end_in(name or "?", value)

    def _hand_to(self, function: Function, call: ast.Call, position: int | str | None, value: _Value) -> None:
        parameters = function.args
        names = [parameter.arg for parameter in (*parameters.posonlyargs, *parameters.args)]
        if names[:1] in (["self"], ["cls"]) and name_of(call.args[0] if call.args else None) != "self":
            del names[0]
        if isinstance(position, int):
            is_known = position < len(names) and not any(isinstance(given, ast.Starred) for given in call.args)
            self.uses.is_computed_with |= not is_known
            if is_known:
                self._enter(function, names[position], value)
            return
        keyword = position or value.key
        if keyword in names or keyword in map(name_of, parameters.kwonlyargs):
            self._enter(function, keyword, value if position else value._replace(key=""))
        elif parameters.kwarg is not None:
            self._go_on(self._members(keyword, with_self=False), value if position else value._replace(key=""))
            self._enter(function, parameters.kwarg.arg, value._replace(key=keyword))
        elif position:
            self.uses.is_computed_with = True  # Another function of that name is meant.

    def _follow_limit(self, limit: ast.AST, excess: int) -> None:
        """Take note of a `range` that ends at the setting plus `excess`."""
        loop = self._program.parent(limit)
        while isinstance(loop, ast.IfExp):
            limit = loop
            loop = self._program.parent(loop)
        if (
            not isinstance(loop, ast.Call)
            or called_name(loop) != "range"
            or loop.args[-1] is not limit
            or loop.args[2:]
        ):
            self.uses.is_computed_with = True
            return
        start = loop.args[0] if len(loop.args) == 2 else None
        first = start.value if isinstance(start, ast.Constant) and isinstance(start.value, int) else 0
        self.uses.loop_excess.add(excess - first)

    def _end_in(self, callee: str, value: _Value) -> None:
        """Take note of a library's function that gets the setting. No name stands for an attribute that lacks it."""
        self.uses.callees.add(callee)
        self.uses.is_in_a_branch |= value.is_in_a_branch or depends_on_a_choice(self._program, value.node, self._names)


def _is_read(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) or isinstance(getattr(node, "ctx", None), ast.Load)
