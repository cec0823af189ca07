"""Finds a loop over a loader in the source, and reads where the values in it come from."""

import ast
from collections.abc import Iterator
from itertools import takewhile

from conformance.watching.gauges.syntax import called_name, names_in, nodes_in, receiver_of
from conformance.watching.gauges.variables import CONVERTING, bare, changed_name

LOOPS = (ast.For, ast.While)
_RESHAPING = ("squeeze", "view", "reshape", "flatten")


class Loop:
    """A `for` statement, in the function or module that has it. Each list has its nodes in the order of the source."""

    def __init__(self, scope: ast.AST, statement: ast.For, outer: ast.AST | None) -> None:
        self.statement = statement
        self.outer = outer
        """The innermost loop around it, which mostly counts the epochs."""
        self.everywhere = list(nodes_in(ast.iter_child_nodes(scope)))
        """All of the function or module."""
        self.around = self.everywhere if outer is None else list(nodes_in([outer]))
        self.inside = list(nodes_in(statement.body))
        later = [node for node in self.around if getattr(node, "lineno", 0) > (statement.end_lineno or 0)]
        self.after = list(takewhile(lambda node: not is_training_loop(node), later))
        """What follows it, up to the outer loop's end or to another loop that trains."""

    @classmethod
    def at(cls, scope: ast.AST, line: int) -> "Loop | None":
        """Return the loop whose head is on this line."""
        outer = None
        for node in nodes_in(ast.iter_child_nodes(scope)):
            if isinstance(node, ast.For) and node.lineno <= line <= (node.iter.end_lineno or 0):
                return cls(scope, node, outer)
            if isinstance(node, LOOPS) and node.lineno < line <= (node.end_lineno or 0):
                outer = node
        return None

    @property
    def loss_function(self) -> str:
        """The text of the function whose very result the loop starts a backward pass from."""
        losses = [receiver_of(node) for node in self.inside if called_name(node) == "backward"]
        if len(losses) != 1 or losses[0] is None:
            return ""
        return self.loss_function_of(losses[0])

    @property
    def scorer(self) -> str:
        """The text of the model whose very result goes to that function."""
        loss_function = self.loss_function
        calls = [node for node in self.inside if isinstance(node, ast.Call) and len(node.args) == 2]
        losses = [call for call in calls if ast.unparse(call.func) == loss_function]
        return self._maker_of(losses[0].args[0]) if len(losses) == 1 else ""

    def may_skip(self) -> bool:
        """Return whether it has a `continue`, or may train only in an `if` without an `else`.

        One that keeps its iterator and also calls `next` on it may lose its batches there.
        """
        iterators = names_in(self.statement.iter, context=ast.Store)
        if any(called_name(node) == "next" and names_in(node) & iterators for node in self.inside):
            return False
        if any(called_name(call) == "islice" and len(call.args) == 4 for call in _calls_in(self.statement.iter)):
            return True  # It has a stride.
        nested = set(nodes_in(node for node in self.inside if isinstance(node, LOOPS)))
        if any(isinstance(node, ast.Continue) and node not in nested for node in self.inside):
            return True
        choices = [node for node in self.inside if isinstance(node, ast.If) and not node.orelse]
        chosen = {node for choice in choices for node in nodes_in(choice.body)}
        if passes := [node for node in self.inside if called_name(node) == "backward"]:
            return chosen.issuperset(passes)
        hands_on = any(isinstance(node, ast.Yield) for node in self.inside)
        return not hands_on and any(map(called_name, chosen))

    def thresholds(self) -> Iterator[tuple[str, int]]:
        """Yield the text of each function whose very result is compared with one half, and the line."""
        for node in self.inside:
            if not isinstance(node, ast.Compare) or ast.unparse(node.comparators[0]) != "0.5":
                continue
            if maker := self._maker_of(node.left):
                yield maker, node.lineno

    def loss_function_of(self, value: ast.expr) -> str:
        """Return the text of the function whose result a value is, if that is called with just two arguments."""
        call = self._call_behind(value, CONVERTING)
        if call is None or len(call.args) != 2 or call.keywords:
            return ""
        return ast.unparse(call.func)

    def _maker_of(self, value: ast.expr) -> str:
        """Return the text of the function that gave a value, which may have been reshaped since."""
        call = self._call_behind(value, CONVERTING + _RESHAPING)
        return "" if call is None else ast.unparse(call.func)

    def _call_behind(self, value: ast.expr, passed_over: tuple[str, ...]) -> ast.Call | None:
        """Return the call that gave a value, directly or through a variable that the loop assigns just once."""
        value = bare(value, passed_over)
        if isinstance(value, ast.Name):
            changes = [node for node in self.inside if changed_name(node) == value.id]
            if len(changes) != 1 or not isinstance(changes[0], ast.Assign):
                return None
            value = bare(changes[0].value, passed_over)
        return value if isinstance(value, ast.Call) else None


def _calls_in(root: ast.AST) -> list[ast.Call]:
    return [node for node in ast.walk(root) if isinstance(node, ast.Call)]


def is_training_loop(node: ast.AST) -> bool:
    """Return whether this is a `for` statement with a backward pass in it."""
    return isinstance(node, ast.For) and any(called_name(inner) == "backward" for inner in nodes_in(node.body))
