"""Finds a loss that all parameters reach through a single sample of the batch."""

from conformance.watching.check import Finding
from conformance.watching.checks._graph import operands
from conformance.watching.measures.graph import LossGraph, Operation

_SMALLEST_BATCH = 4
_FEWEST_STEPS = 3
_FIX = "Add up the losses of all samples. Look for a `return` in a loop, or `=` in place of `+=`."


class OneSample:
    def __init__(self) -> None:
        self.batch_size = 0
        """Of the latest pass that may train."""
        self._rows: dict[int, int | None] = {}
        """By the step, for the first few: the row that its losses were taken from, if they have just one."""
        self._found: Finding | None = None

    def note_graph(self, graph: LossGraph) -> None:
        if len(self._rows) == _FEWEST_STEPS:
            return
        choices = _choices_of_a_row(graph, self.batch_size)
        rows = {choice.only_row for choice in choices}
        row = rows.pop() if len(rows) == 1 else None
        step = graph.when.step
        # A loop may give each sample a backward pass of its own.
        self._rows[step] = row if self._rows.get(step, row) == row else None
        # A second axis of the batch's size may be the true one, as when a sequence comes first.
        is_certain = all(_shape_before(choice).count(self.batch_size) == 1 for choice in choices)
        if row is not None and is_certain and self._found is None:
            seen = f"only sample {row} of the batch's {self.batch_size} has a part in the loss"
            self._found = Finding(seen, graph.when, is_note=True, fix=_FIX)

    def finding(self) -> Finding | None:
        rows = list(self._rows.values())
        is_lasting = len(rows) == _FEWEST_STEPS and len(set(rows)) == 1 and None not in rows
        return self._found if is_lasting else None


def _choices_of_a_row(graph: LossGraph, batch_size: int) -> list[Operation]:
    """Return the operations that take one row of a batch, if every way to a parameter leads through one of them."""
    if batch_size < _SMALLEST_BATCH or not graph.operations:
        return []
    choices = []
    seen = {graph.operations[0]}
    waiting = list(seen)
    while waiting:
        operation = waiting.pop()
        if operation.only_row is not None and _shape_before(operation)[:1] == (batch_size,):
            choices.append(operation)
        elif inputs := operands(operation):
            waiting += set(inputs) - seen
            seen.update(inputs)
        else:
            return []  # A parameter, or the end of what was read.
    return choices


def _shape_before(choice: Operation) -> tuple[int, ...]:
    """Return the shape of what a row is taken from, or nothing if that is a parameter."""
    source = choice.inputs[0]
    return source.shape or () if source is not None and source.inputs else ()
