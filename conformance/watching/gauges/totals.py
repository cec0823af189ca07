"""Reads from its source what a loop over a loader adds up, where each total starts anew, and what divides it.

For instance:

    total = 0                       # Its start.
    for inputs, targets in loader:
        total += loss.item()        # Its term.
    print(total / len(loader))      # Its mean, with the divisor.
"""

import ast
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from conformance.watching.gauges.divisors import kind_of_divisor
from conformance.watching.gauges.loop import Loop
from conformance.watching.gauges.syntax import called_name, names_in, nodes_in, receiver_of
from conformance.watching.gauges.variables import bare, changed_name, is_operation, starts_anew, term_added
from conformance.watching.measures.loops import Divisor, Start, Term, Total, Window

_FIGURE = re.compile(r"loss|acc|correct|score|err|metric|pred|label|target|top\d|dice|iou|mse|mae|psnr", re.IGNORECASE)
_SIZE = re.compile(r"size|shape|len\(")
_SUMMING_UP = ("mean", "average", "cat", "concatenate", "stack")


class _Mean(NamedTuple):
    """Where a total is summed up."""

    line: int
    divisor: ast.expr | None = None


class _Added(NamedTuple):
    """What each batch adds to a total."""

    term: Term
    loss_function: str = ""


def totals_of(loop: Loop) -> Iterator[Total]:
    """Yield the variables with a figure's name that the loop changes, and of which a later line takes the mean."""
    for name in dict.fromkeys(filter(_FIGURE.search, map(changed_name, loop.inside))):
        mean = _mean_of(loop, name)
        if mean is None:
            continue
        terms = _terms_among(loop.inside, name)
        added = _kind_of_term(loop, terms[0]) if len(terms) == 1 else _Added(Term.OTHER)
        divisor = Divisor.OTHER
        divided_by = ""
        if mean.divisor is not None:
            divisor = kind_of_divisor(loop, mean.divisor)
            divided_by = ast.unparse(mean.divisor)
        start = _start_of(loop, name, is_added_to=bool(terms))
        yield Total(name, start, added.term, added.loss_function, divisor, divided_by, mean.line)


def windows_of(loop: Loop) -> Iterator[Window]:
    """Yield the totals of which a mean is shown at every so many batches, under `if index % period == 0`."""
    branches = [node for node in loop.inside if isinstance(node, ast.If) and "%" in ast.unparse(node.test)]
    for branch in branches:
        periods = [node.right for node in nodes_in([branch.test]) if is_operation(node, ast.Mod)]
        if len(periods) != 1:
            continue
        quotients = [node for node in nodes_in(branch.body) if is_operation(node, ast.Div)]
        for quotient in quotients:
            name = ast.unparse(bare(quotient.left))
            terms = _terms_among(loop.statement.body, name)
            if not _FIGURE.search(name) or len(terms) != 1:
                continue
            # With a branch in a branch, the period may count updates of several batches each.
            is_nested = sum(quotient in nodes_in(other.body) for other in branches) > 1
            yield Window(
                name,
                period=ast.unparse(periods[0]),
                divided_by=ast.unparse(quotient.right),
                is_reset=any(starts_anew(node, name) for node in loop.inside),
                is_comparable=not is_nested and bool(_kind_of_term(loop, terms[0]).loss_function),
                line=quotient.lineno,
            )


def _terms_among(nodes: Iterable[ast.AST], name: str) -> list[ast.expr]:
    return [term for node in nodes if (term := term_added(node, name)) is not None]


def _mean_of(loop: Loop, name: str) -> _Mean | None:
    """Return the first use of a total after the loop, if that makes a mean of it."""
    for node in loop.after:
        if isinstance(node, ast.AugAssign) and changed_name(node) == name:
            return _Mean(node.lineno, node.value) if isinstance(node.op, ast.Div) else None
        if is_operation(node, ast.Div) and _is_just(node.left, name):
            return _Mean(node.lineno, node.right)
        if is_operation(node, ast.Div) and name in names_in(node.left):
            return _Mean(node.lineno) if ast.unparse(node.left) == f"sum({name})" else None
        if isinstance(node, ast.expr) and _sums_up(node, name):
            return _Mean(node.lineno)
        if starts_anew(node, name):
            break
    return None


def _sums_up(value: ast.expr, name: str) -> bool:
    """Return whether a value is like `np.mean(losses)` or `losses.avg`."""
    if isinstance(value, ast.Call) and called_name(value) in _SUMMING_UP and value.args:
        return _is_just(value.args[0], name)
    return isinstance(value, ast.Attribute) and value.attr == "avg" and _is_just(value.value, name)


def _is_just(value: ast.expr, name: str) -> bool:
    """Return whether a value is this variable, at most in percent."""
    value = bare(value)
    if is_operation(value, ast.Mult):
        factors = [part for part in (value.left, value.right) if ast.unparse(part) not in ("100", "100.0", "1.0")]
        return len(factors) == 1 and _is_just(factors[0], name)
    return isinstance(value, ast.Name) and value.id == name


def _start_of(loop: Loop, name: str, *, is_added_to: bool) -> Start:
    """Return when a total starts anew. In any doubt, that is at each pass, as it should be."""
    restarts = [node for node in loop.inside if starts_anew(node, name)]
    if restarts and all(node in loop.statement.body for node in restarts):  # None is under a condition.
        return Start.EACH_BATCH
    is_shared = any(isinstance(node, ast.Global | ast.Nonlocal) for node in loop.everywhere)
    is_reset = any(starts_anew(node, name) or called_name(node) in ("reset", "clear") for node in loop.around)
    is_bound = any(starts_anew(node, name) for node in loop.everywhere)
    if is_added_to and loop.outer is not None and is_bound and not is_reset and not is_shared:
        return Start.ONCE
    return Start.EACH_PASS


def _kind_of_term(loop: Loop, term: ast.expr) -> _Added:
    term = bare(term)
    if function := loop.loss_function_of(term):
        return _Added(Term.LOSS, function)
    if is_operation(term, ast.Mult):
        for loss, factor in ((term.left, term.right), (term.right, term.left)):
            if (function := loop.loss_function_of(loss)) and _SIZE.search(ast.unparse(factor)):
                return _Added(Term.LOSS_TIMES_SIZE, function)
    return _Added(Term.COUNT if _counts_matches(term) else Term.OTHER)


def _counts_matches(term: ast.expr) -> bool:
    """Return whether a term is like `(predicted == targets).sum()`."""
    summed = receiver_of(term)
    if called_name(term) != "sum" or summed is None:
        return False
    return isinstance(bare(summed), ast.Compare) or called_name(bare(summed)) == "eq"
