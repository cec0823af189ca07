"""Finds a loss that all parameters reach through a single sample of the batch."""

from conformance.watching.check import Finding
from conformance.watching.checks._graph import operands
from conformance.watching.measures.graph import LossGraph, Operation

_SMALLEST_BATCH = 4
_FEWEST_STEPS = 3


class OneSample:
    def __init__(self) -> None:
        self.batch_size = 0
        """Of the latest pass that may train."""
        self._rows: dict[int, int | None] = {}
        """By the step, for the first few: the row that its losses were taken from, if they have just one."""
        self._found: Finding | None = None

    def note_graph(self, graph: LossGraph) -> None:
        step = graph.when.step
        if len(self._rows) == _FEWEST_STEPS:
            return
        row = _only_row(graph, self.batch_size)
        # A loop may give each sample a backward pass of its own.
        self._rows[step] = row if self._rows.get(step, row) == row else None
        if row is not None and self._found is None:
            seen = f"only sample {row} of the batch's {self.batch_size} has a part in the loss"
            fix = "Add up the losses of all samples. Look for a `return` in a loop, or `=` in place of `+=`."
            self._found = Finding(seen, graph.when, is_note=True, fix=fix)

    def finding(self) -> Finding | None:
        rows = list(self._rows.values())
        is_lasting = len(rows) == _FEWEST_STEPS and len(set(rows)) == 1 and None not in rows
        return self._found if is_lasting else None


def _only_row(graph: LossGraph, batch_size: int) -> int | None:
    if batch_size < _SMALLEST_BATCH or not graph.operations:
        return None
    rows = set()
    seen = {graph.operations[0]}
    waiting = list(seen)
    while waiting:
        operation = waiting.pop()
        if _takes_a_sample(operation, batch_size):
            rows.add(operation.only_row)
        elif not (inputs := operands(operation)):
            return None  # A parameter, or the end of what was read.
        else:
            waiting += set(inputs) - seen
            seen.update(inputs)
    return rows.pop() if len(rows) == 1 else None


def _takes_a_sample(operation: Operation, batch_size: int) -> bool:
    """A second axis of the batch's size may be the true one, as when a sequence comes first."""
    source = operation.inputs[0] if operation.only_row is not None else None
    shape = source.shape if source is not None and source.inputs else None
    return shape is not None and shape[:1] == (batch_size,) and batch_size not in shape[1:]
