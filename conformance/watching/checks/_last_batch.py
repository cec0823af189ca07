"""Finds a backward pass that stands after the loop over the batches, and so has only the last of them."""

from conformance.watching.check import Finding
from conformance.watching.checks._graph import operands, whole_loss
from conformance.watching.events import Forward, Pass, PassEnd
from conformance.watching.measures.graph import LossGraph

_FEWEST_BATCHES = 3
_FEWEST_PASSES = 2


class LastBatchOnly:
    def __init__(self) -> None:
        self._with_graphs: Pass | None = None
        self._idle: PassEnd | None = None
        """The latest whole pass that built graphs, and had no backward pass."""
        self._idle_passes = 0
        self._losses = 0
        self._first: LossGraph | None = None
        self._is_ruled_out = False

    def note_forward(self, event: Forward) -> None:
        if event.has_grad and event.stage is None and event.loader is not None:
            self._with_graphs = event.loader

    def note_end(self, event: PassEnd) -> None:
        self._is_ruled_out |= event.is_trained
        if event.loader is self._with_graphs and event.is_complete and event.pulled >= _FEWEST_BATCHES:
            self._idle = event
            self._idle_passes += 1

    def note_graph(self, event: LossGraph) -> None:
        """A loss that is added up over the pass has a term, or rows, for each batch."""
        self._losses += 1
        self._first = self._first or event
        loss, _ = whole_loss(event)
        rows = [operand.shape[0] for operand in operands(loss) if operand.shape and loss.is_a_reduced_loss]
        batch_size = 0 if self._idle is None else self._idle.loader.batch_size or 0
        self._is_ruled_out |= not rows or rows[0] > batch_size or self._losses > self._idle_passes

    def finding(self) -> Finding | None:
        if self._is_ruled_out or self._losses < _FEWEST_PASSES or self._idle is None or self._first is None:
            return None
        seen = f"the backward pass comes after the loop over {self._idle.loader.name}, and has only the last"
        fix = "Indent `backward()` and `step()` into that loop."
        return Finding(f"{seen} of its {self._idle.pulled:,} batches", self._first.when, is_note=True, fix=fix)
