"""Reads from the source what the divisor of a loop's total counts."""

import ast
import re

from conformance.watching.gauges.loop import Loop
from conformance.watching.gauges.syntax import called_name, names_in, nodes_in
from conformance.watching.gauges.variables import bare, changed_name, is_operation
from conformance.watching.measures.loops import Divisor

_SPLIT = re.compile(r"(?<![a-z])(train(?!er)|val(?!ue)(?:id(?:ation)?)?|test)")
_DATASET = re.compile("(data_?|_)(set|ds)$")


def kind_of_divisor(loop: Loop, divisor: ast.expr) -> Divisor:
    divisor = bare(divisor)
    dividends = [node.left for node in loop.after if is_operation(node, ast.Div)]
    if divisor in nodes_in(dividends):
        return Divisor.OTHER  # The quotient is divided again.
    if isinstance(divisor, ast.Name) and _counts_from_0(loop, divisor.id):
        return Divisor.LAST_INDEX
    if isinstance(divisor, ast.Call) and called_name(divisor) == "len" and len(divisor.args) == 1:
        return _kind_of_length(ast.unparse(divisor.args[0]), _iterated_texts(loop))
    return Divisor.OTHER


def _counts_from_0(loop: Loop, name: str) -> bool:
    """Return whether the loop is `for name, batch in enumerate(loader)`, and nothing else sets that variable."""
    iterated = loop.statement.iter
    target = loop.statement.target
    if not isinstance(iterated, ast.Call) or called_name(iterated) != "enumerate":
        return False
    is_index = isinstance(target, ast.Tuple) and ast.unparse(target.elts[0]) == name
    is_changed = any(changed_name(node) == name for node in loop.around)
    starts = [*iterated.args[1:], *(keyword.value for keyword in iterated.keywords)]
    return is_index and not is_changed and all(ast.unparse(start) == "0" for start in starts)


def _kind_of_length(measured: str, iterated: set[str]) -> Divisor:
    """Return what `len(measured)` counts, for a loop over `iterated`."""
    if measured in iterated and not measured.endswith(".dataset"):
        return Divisor.BATCHES
    loader = measured.removesuffix(".dataset")
    if loader in iterated:
        return Divisor.SAMPLES
    if _is_another_set(loader, iterated):
        return Divisor.ANOTHER_SET
    return Divisor.SAMPLES if _DATASET.search(measured) else Divisor.OTHER


def _iterated_texts(loop: Loop) -> set[str]:
    """Return what the loop's head names, and what a progress bar of that name was made of."""
    head = loop.statement.iter
    names = names_in(head)
    assigned = [node.value for node in loop.everywhere if isinstance(node, ast.Assign) and changed_name(node) in names]
    bars = [value for value in assigned if isinstance(value, ast.Call) and called_name(value) == "tqdm"]
    nodes = nodes_in([head, *(bar.args[0] for bar in bars if bar.args)])
    return {ast.unparse(node) for node in nodes if isinstance(node, ast.Name | ast.Attribute | ast.Subscript)}


def _is_another_set(measured: str, iterated: set[str]) -> bool:
    """Return whether the names show two different splits.

    Many programs call one set both `val` and `test`, as in `val_loader` over `test_set`. So those two count only if
    the names are otherwise equal.
    """
    own = {split for text in iterated for split in _splits_in(text)}
    other = _splits_in(measured)
    if not own or not other or own & other:
        return False
    is_a_sibling = _SPLIT.sub("", measured.lower()) in {_SPLIT.sub("", text.lower()) for text in iterated}
    return is_a_sibling or "tra" in own | other


def _splits_in(text: str) -> set[str]:
    """Return the first three letters of each split that a name has."""
    return {split[:3] for split in _SPLIT.findall(text.lower())}
