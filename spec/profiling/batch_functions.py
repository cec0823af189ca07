"""Tells which function makes the batches of a plain loop that has no loader.

It is one whose result goes into the model, and whose arguments do not come from the model. So `get_batch()` and a
replay buffer's `sample()` are such functions, and an environment's `step(action)` is not.
"""

from collections import deque
from collections.abc import Sequence

from spec.profiling.places import is_machinery
from spec.profiling.stacks import StackEntry
from spec.profiling.statements import Statement, Statements, statements_of

_MOST_FUNCTIONS = 64
_MOST_UNREAD = 64


class BatchFunctions:
    def __init__(self) -> None:
        self._model_calls: dict[int, dict[int, StackEntry]] = {}
        """By the id of a function's code and then by offset, the calls of the user's that have led to a model's."""
        self._unread: deque[Sequence[StackEntry]] = deque(maxlen=_MOST_UNREAD)

    def note_model_call(self, calls: Sequence[StackEntry]) -> None:
        """Take note of the calls through which a model is running, the innermost first. Any thread may."""
        if calls:
            self._unread.append(calls)

    def _read(self, calls: Sequence[StackEntry]) -> None:
        """Keep the user's calls up to the nearest loop. What lies beyond it prepares whole runs, and no batches."""
        for call in calls:
            if call.is_users and call.code.co_name != "forward" and len(self._model_calls) < _MOST_FUNCTIONS:
                self._model_calls.setdefault(id(call.code), {})[call.offset] = call
                if statements_of(call.code).loop_around(call.offset):
                    return

    def running(self, calls: Sequence[StackEntry]) -> str:
        """Return the name of the batch function that is running in these calls, the innermost first, if one is."""
        while self._unread:
            self._read(self._unread.popleft())
        for depth, call in enumerate(calls):
            model_calls = list(self._model_calls.get(id(call.code), ()))
            if not model_calls:
                continue
            callees = [inner for inner in calls[:depth] if inner.is_named and not is_machinery(inner.code.co_filename)]
            if callees and _feeds_model(statements_of(call.code), call.offset, model_calls):
                return callees[-1].function
            break
        return ""


def _feeds_model(statements: Statements, offset: int, model_calls: list[int]) -> bool:
    """Return whether the call at `offset` makes the arguments of those at `model_calls`, and needs none's result."""
    statement = statements.at(offset)
    if statement is None:
        return False
    if in_statement := [model_call for model_call in model_calls if model_call in statement.offsets]:
        return all(statements.is_argument(offset, model_call) for model_call in in_statement)
    nearby = statements.all
    if loop := statements.loop_around(offset):
        nearby = [other for other in nearby if other.offsets[-1] in loop]
    elif any(map(statements.loop_around, model_calls)):
        return False  # It prepares a loop, as by building the model.
    inputs = frozenset().union(*map(statements.arguments_at, model_calls))
    outputs = frozenset().union(*(_assigned_at(statements, model_call) for model_call in model_calls))
    is_independent = statement.uses.isdisjoint(_derived_from(outputs, nearby))
    return is_independent and not inputs.isdisjoint(_derived_from(statement.assigns, nearby))


def _assigned_at(statements: Statements, offset: int) -> frozenset[str]:
    statement = statements.at(offset)
    return frozenset() if statement is None else statement.assigns


def _derived_from(names: frozenset[str], statements: list[Statement]) -> frozenset[str]:
    """Return these names, and all whose values are computed from theirs."""
    while True:
        more = names.union(*(statement.assigns for statement in statements if statement.uses & names)) - {"_"}
        if more == names:
            return names
        names = more
