"""Reads from its source what a loop over a loader adds up, where each total starts anew, and what divides it."""

import ast
import re
from collections.abc import Iterator
from itertools import takewhile
from typing import TypeGuard

from conformance.watching.gauges.syntax import called_name, names_in, nodes_in, receiver_of
from conformance.watching.measures.loops import Divisor, Start, Term, Total, Window

_FIGURE = re.compile(r"loss|acc|correct|score|err|metric|pred|label|target|top\d|dice|iou|mse|mae|psnr", re.IGNORECASE)
_SAME_VALUE = ("item", "detach", "cpu", "float", "double", "numpy", "int", "long")
_RESHAPING = ("squeeze", "view", "reshape", "flatten")
_RESETTING = ("zero_", "fill_", "reset", "clear")
_SPLIT = re.compile(r"(?<![a-z])(train(?!er)|val(?!ue)(?:id(?:ation)?)?|test)")
_COLLECTING = ("append", "extend", "update")
_SUMMING_UP = ("mean", "average", "cat", "concatenate", "stack")
_LOOPS = (ast.For, ast.While)


class Loop:
    """A `for` statement, in the function or module that has it."""

    def __init__(self, scope: ast.AST, path: list[ast.AST], loop: ast.For) -> None:
        self.scope = list(ast.iter_child_nodes(scope))
        self.loop = loop
        self.outer = next((node for node in reversed(path) if isinstance(node, _LOOPS)), None)
        self.inside = list(nodes_in(loop.body))
        self.around = list(nodes_in([self.outer] if self.outer else self.scope))
        later = [node for node in self.around if getattr(node, "lineno", 0) > (loop.end_lineno or 0)]
        self.after = list(takewhile(lambda node: not isinstance(node, ast.For) or not _calls_backward(node), later))

    @classmethod
    def at(cls, scope: ast.AST, line: int) -> "Loop | None":
        """Return the loop whose head is on this line."""
        path: list[ast.AST] = []
        for node in nodes_in(ast.iter_child_nodes(scope)):
            if isinstance(node, ast.For) and node.lineno <= line <= (node.iter.end_lineno or 0):
                return cls(scope, path, node)
            if isinstance(node, _LOOPS) and node.lineno < line <= (node.end_lineno or 0):
                path.append(node)
        return None

    @property
    def loss_function(self) -> str:
        """The text of the function whose very result the loop starts a backward pass from."""
        losses = [receiver_of(node) for node in self.inside if called_name(node) == "backward"]
        return self._function_of(losses[0]) if len(losses) == 1 and losses[0] is not None else ""

    @property
    def scorer(self) -> str:
        """The text of the model whose very result goes to that function."""
        calls = [node for node in self.inside if isinstance(node, ast.Call) and len(node.args) == 2]
        losses = [call for call in calls if ast.unparse(call.func) == self.loss_function]
        return self._maker_of(losses[0].args[0]) if len(losses) == 1 else ""

    def thresholds(self) -> Iterator[tuple[str, int]]:
        """Yield the text of each function whose very result is compared with one half, and the line."""
        for node in self.inside:
            is_halved = isinstance(node, ast.Compare) and ast.unparse(node.comparators[0]) == "0.5"
            if isinstance(node, ast.Compare) and is_halved and (maker := self._maker_of(node.left)):
                yield maker, node.lineno

    def windows(self) -> Iterator[Window]:
        """Yield the totals of which a mean is shown at every so many batches."""
        branches = [node for node in self.inside if isinstance(node, ast.If) and "%" in ast.unparse(node.test)]
        for branch in branches:
            periods = [node.right for node in nodes_in([branch.test]) if _is_operation(node, ast.Mod)]
            quotients = [node for node in nodes_in(branch.body) if _is_operation(node, ast.Div)]
            for quotient in quotients if len(periods) == 1 else ():
                name = ast.unparse(_bare(quotient.left))
                terms = [term for node in self.loop.body if (term := _term_added(node, name)) is not None]
                if _FIGURE.search(name) and len(terms) == 1:
                    is_reset = any(_starts_anew(node, name) for node in self.inside)
                    texts = ast.unparse(periods[0]), ast.unparse(quotient.right)
                    # With a branch in a branch, the period may count updates of several batches each.
                    is_nested = sum(quotient in nodes_in(other.body) for other in branches) > 1
                    is_comparable = not is_nested and bool(self._kind_of(terms[0])[1])
                    yield Window(name, *texts, is_reset, is_comparable, quotient.lineno)

    def totals(self) -> Iterator[Total]:
        for name in dict.fromkeys(filter(_FIGURE.search, map(_changed_name, self.inside))):
            reading = self._reading_of(name)
            if reading is None:
                continue
            line, divisor = reading
            terms = [term for node in self.inside if (term := _term_added(node, name)) is not None]
            kind, function = self._kind_of(terms[0]) if len(terms) == 1 else (Term.OTHER, "")
            text = "" if divisor is None else ast.unparse(divisor)
            yield Total(name, self._start_of(name, terms), kind, function, self._divisor_of(divisor), text, line)

    def leftovers(self) -> Iterator[tuple[str, int]]:
        """Yield the variables that the loop reads, and that only an earlier loop's batches have given a value."""
        own = names_in(self.loop, context=ast.Store)
        own |= {node.arg for node in nodes_in(self.scope) if isinstance(node, ast.arg)}
        for other in nodes_in(self.scope):
            if not isinstance(other, ast.For) or (other.end_lineno or 0) >= self.loop.lineno:
                continue
            if not _calls_backward(other) or any(isinstance(node, _LOOPS) for node in nodes_in(other.body)):
                continue
            within = set(nodes_in([other]))
            bound = [node for node in nodes_in(self.scope) if node not in within and isinstance(node, ast.Name)]
            stale = _from_the_batch(other) - own - names_in(*bound, context=ast.Store)
            sizes = {node.value for node in self.inside if isinstance(node, ast.Attribute) and _is_a_size(node)}
            for node in self.inside:
                if isinstance(node, ast.Name) and node.id in stale and node not in sizes and self._computes_with(node):
                    yield node.id, node.lineno

    def _computes_with(self, name: ast.Name) -> bool:
        statements = (node for node in self.inside if isinstance(node, ast.Assign | ast.AugAssign))
        values: list[ast.AST] = [statement.value for statement in statements]
        values += [node for node in self.inside if called_name(node) in _COLLECTING]
        return any(name in nodes_in([value]) for value in values if not isinstance(value, ast.JoinedStr | ast.Dict))

    def _reading_of(self, name: str) -> tuple[int, ast.expr | None] | None:
        """Return the first line after the loop that makes a mean of a total, with the divisor if it has one."""
        for node in self.after:
            if isinstance(node, ast.AugAssign) and _changed_name(node) == name:
                return (node.lineno, node.value) if isinstance(node.op, ast.Div) else None
            if _is_operation(node, ast.Div) and _is_just(node.left, name):
                return node.lineno, node.right
            if _is_operation(node, ast.Div) and name in names_in(node.left):
                return (node.lineno, None) if ast.unparse(node.left) == f"sum({name})" else None
            if isinstance(node, ast.Call) and called_name(node) in _SUMMING_UP and node.args:
                if _is_just(node.args[0], name):
                    return node.lineno, None
            elif isinstance(node, ast.Attribute) and node.attr == "avg" and _is_just(node.value, name):
                return node.lineno, None
            if _starts_anew(node, name):
                break
        return None

    def _start_of(self, name: str, terms: list[ast.expr]) -> Start:
        assignments = [node for node in self.loop.body if _starts_anew(node, name)]
        if assignments and not any(_starts_anew(node, name) for node in self.inside if node not in assignments):
            return Start.EACH_BATCH
        is_shared = any(isinstance(node, ast.Global | ast.Nonlocal) for node in nodes_in(self.scope))
        is_reset = any(_starts_anew(node, name) or called_name(node) in ("reset", "clear") for node in self.around)
        is_bound = any(_starts_anew(node, name) for node in nodes_in(self.scope))
        if terms and self.outer is not None and is_bound and not is_reset and not is_shared:
            return Start.ONCE
        return Start.EACH_PASS

    def _kind_of(self, term: ast.expr) -> tuple[Term, str]:
        term = _bare(term)
        if function := self._function_of(term):
            return Term.LOSS, function
        if isinstance(term, ast.BinOp) and isinstance(term.op, ast.Mult):
            for loss, factor in ((term.left, term.right), (term.right, term.left)):
                if (function := self._function_of(loss)) and re.search(r"size|shape|len\(", ast.unparse(factor)):
                    return Term.LOSS_TIMES_SIZE, function
        counted = receiver_of(term) if called_name(term) == "sum" else None
        if counted is not None and (isinstance(_bare(counted), ast.Compare) or called_name(_bare(counted)) == "eq"):
            return Term.COUNT, ""
        return Term.OTHER, ""

    def _function_of(self, value: ast.expr) -> str:
        """Return the text of the function whose result a value is, if that is called with no more than two tensors."""
        value = _bare(value)
        if isinstance(value, ast.Name):
            changes = [node for node in self.inside if _changed_name(node) == value.id]
            if len(changes) != 1 or not isinstance(changes[0], ast.Assign):
                return ""
            value = _bare(changes[0].value)
        is_plain = isinstance(value, ast.Call) and len(value.args) == 2 and not value.keywords
        return ast.unparse(value.func) if isinstance(value, ast.Call) and is_plain else ""

    def _maker_of(self, value: ast.expr) -> str:
        """Return the text of the function that gave a value, which may have been reshaped since."""
        value = _bare(value, _SAME_VALUE + _RESHAPING)
        if isinstance(value, ast.Name):
            changes = [node for node in self.inside if _changed_name(node) == value.id]
            if len(changes) != 1 or not isinstance(changes[0], ast.Assign):
                return ""
            value = _bare(changes[0].value, _SAME_VALUE + _RESHAPING)
        return ast.unparse(value.func) if isinstance(value, ast.Call) else ""

    def _divisor_of(self, divisor: ast.expr | None) -> Divisor:
        if divisor is None:
            return Divisor.OTHER
        divisor = _bare(divisor)
        parents = [node for node in self.after if _is_operation(node, ast.Div)]
        if any(divisor in nodes_in([parent.left]) for parent in parents):
            return Divisor.OTHER  # The quotient is divided again.
        if isinstance(divisor, ast.Name) and self._counts_from_0(divisor.id):
            return Divisor.LAST_INDEX
        if not isinstance(divisor, ast.Call) or called_name(divisor) != "len" or len(divisor.args) != 1:
            return Divisor.OTHER
        measured = ast.unparse(divisor.args[0])
        loader = measured.removesuffix(".dataset")
        texts = self._iterated_texts()
        if loader in texts:
            return Divisor.BATCHES if loader == measured else Divisor.SAMPLES
        if _is_another_set(loader, texts):
            return Divisor.ANOTHER_SET
        return Divisor.SAMPLES if re.search("(data_?|_)(set|ds)$", measured) else Divisor.OTHER

    def _counts_from_0(self, name: str) -> bool:
        iterated = self.loop.iter
        target = self.loop.target
        if not isinstance(iterated, ast.Call) or called_name(iterated) != "enumerate":
            return False
        is_index = isinstance(target, ast.Tuple) and ast.unparse(target.elts[0]) == name
        is_changed = any(_changed_name(node) == name for node in self.around)
        start = [*iterated.args[1:], *(keyword.value for keyword in iterated.keywords)]
        return is_index and not is_changed and all(ast.unparse(first) == "0" for first in start)

    def _iterated_texts(self) -> set[str]:
        """Return what the loop's head names, and what a progress bar of that name was made of."""
        roots: list[ast.AST] = [self.loop.iter]
        names = names_in(self.loop.iter)
        for node in nodes_in(self.scope):
            value = node.value if isinstance(node, ast.Assign) and _changed_name(node) in names else None
            if isinstance(value, ast.Call) and called_name(value) == "tqdm":
                roots += value.args[:1]
        return {
            ast.unparse(node) for node in nodes_in(roots) if isinstance(node, ast.Name | ast.Attribute | ast.Subscript)
        }


def _is_another_set(measured: str, iterated: set[str]) -> bool:
    """Go by the names. Many programs call one set both `val` and `test`, as in `val_loader` over `test_set`."""
    own = {split for text in iterated for split in _splits_in(text)}
    other = _splits_in(measured)
    if not own or not other or own & other:
        return False
    is_a_sibling = _SPLIT.sub("", measured.lower()) in {_SPLIT.sub("", text.lower()) for text in iterated}
    return is_a_sibling or "tra" in own | other


def _splits_in(text: str) -> set[str]:
    """Return the first three letters of each split that a name has."""
    return {split[:3] for split in _SPLIT.findall(text.lower())}


def _calls_backward(loop: ast.For) -> bool:
    return any(called_name(node) == "backward" for node in nodes_in(loop.body))


def _is_a_size(node: ast.Attribute) -> bool:
    return node.attr in ("size", "shape", "device", "dtype")


def _from_the_batch(loop: ast.For) -> set[str]:
    """Return the names of a loop's batch, and of what its body computes from that."""
    target = loop.target
    if called_name(loop.iter) == "range":
        return set()
    if "enumerate" in names_in(loop.iter) and isinstance(target, ast.Tuple):
        target = target.elts[-1]
    names = names_in(target, context=ast.Store)
    for node in nodes_in(loop.body):
        if isinstance(node, ast.Assign) and names & names_in(node.value):
            parts = list(nodes_in([node.value]))
            if not any(
                called_name(part) == "len" or (isinstance(part, ast.Attribute) and _is_a_size(part)) for part in parts
            ):
                names |= names_in(*node.targets, context=ast.Store)
    return names


def _changed_name(node: ast.AST) -> str:
    """Return the variable that a statement assigns, or that a call collects a value in."""
    target = receiver_of(node) if called_name(node) in _COLLECTING else None
    if isinstance(node, ast.AugAssign):
        target = node.target
    elif isinstance(node, ast.Assign):
        target = node.targets[0]
    return target.id if isinstance(target, ast.Name) else ""


def _starts_anew(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.Delete):
        return any(name in ast.unparse(target) for target in node.targets)
    if called_name(node) in _RESETTING and (receiver := receiver_of(node)) is not None:
        return ast.unparse(_bare(receiver)) == name
    if isinstance(node, ast.AugAssign):
        return ast.unparse(node) in (f"{name} -= {name}", f"{name} *= 0", f"{name} *= 0.0")
    if isinstance(node, ast.AnnAssign):
        return ast.unparse(node.target) == name
    if not isinstance(node, ast.Assign):
        return False
    return name in names_in(*node.targets, context=ast.Store) and name not in names_in(node.value)


def _term_added(node: ast.AST, name: str) -> ast.expr | None:
    if _changed_name(node) != name:
        return None
    if isinstance(node, ast.Call):
        return node  # What is collected is not judged.
    if isinstance(node, ast.AugAssign):
        return node.value if isinstance(node.op, ast.Add) else None
    value = node.value if isinstance(node, ast.Assign) else None
    if isinstance(value, ast.BinOp) and isinstance(value.op, ast.Add) and ast.unparse(value.left) == name:
        return value.right
    return None


def _is_operation(node: ast.AST, operator: type) -> TypeGuard[ast.BinOp]:
    return isinstance(node, ast.BinOp) and isinstance(node.op, operator)


def _bare(value: ast.expr, calls: tuple[str, ...] = _SAME_VALUE) -> ast.expr:
    """Return a value without the calls that only change its type or its device."""
    while True:
        if isinstance(value, ast.Attribute) and value.attr == "data":
            value = value.value
        elif isinstance(value, ast.Call) and called_name(value) in calls and (receiver_of(value) or value.args):
            value = receiver_of(value) or value.args[0]
        else:
            return value


def _is_just(value: ast.expr, name: str) -> bool:
    """Return whether a value is this variable, at most in percent."""
    value = _bare(value)
    if isinstance(value, ast.BinOp) and isinstance(value.op, ast.Mult):
        factors = [part for part in (value.left, value.right) if ast.unparse(part) not in ("100", "100.0", "1.0")]
        return len(factors) == 1 and _is_just(factors[0], name)
    return isinstance(value, ast.Name) and value.id == name
