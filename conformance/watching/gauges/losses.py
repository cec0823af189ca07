"""Reads the loss of each backward pass, and has its graph looked at when that is due."""

from math import isfinite
from typing import Any

import torch

from conformance.watching.events import When
from conformance.watching.gauges.ledger import ParameterLedger
from conformance.watching.gauges.operations import GraphReader
from conformance.watching.gauges.origins import find_origin
from conformance.watching.gauges.probabilities import ProbabilityGauge
from conformance.watching.gauges.updates import UpdateGauge
from conformance.watching.measures.graph import LossGraph
from conformance.watching.measures.numbers import LossNotFinite, Origin, OriginKind
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.courier import Courier, Tape
from conformance.watching.runtime.places import here
from conformance.watching.runtime.static import is_a
from conformance.watching.runtime.tensors import readable
from conformance.watching.runtime.values import number_on_host, unseen
from conformance.watching.sampling import ReadAllowance

_WHOLE_GRAPHS = 3
"""Of so many first backward passes, the whole graph is read. Of later ones, only the end."""
_MOST_NODES = 4000
_LAST_NODES = 64
_LONGEST_GAP = 1021
_SEARCHES_FOR_ORIGIN = 2


class LossGauge:
    def __init__(self, context: Context, courier: Courier, ledger: ParameterLedger, updates: UpdateGauge) -> None:
        self.is_late = False
        """Whether losses are read after their graphs are gone. Then call `note_input` once for each."""
        self.probabilities = ProbabilityGauge(context)
        self._context = context
        self._graphs = GraphReader(ledger, courier, self.probabilities, context.emit)
        self._ledger = ledger
        self._updates = updates
        self._tape: Tape[When] = Tape(courier, self._take)
        self._inputs: Tape[When] = Tape(courier, self._take_input)
        self._sum = 0.0
        self._count = 0
        self._was_scaled = False
        """Whether the coming pass's loss was read before a scaler got it."""
        self._next_graph = 0
        self._wants_origin = False
        self._searches = ReadAllowance(_SEARCHES_FOR_ORIGIN)
        self.place = ""
        """The line that starts the backward pass, as it was last looked up."""

    def note_scaling(self, loss: Any) -> None:
        if is_a(loss, torch.Tensor):
            self._was_scaled = True
            self._record(loss)

    def _record(self, loss: torch.Tensor) -> None:
        self._tape.add(loss, self._context.position.when())
        self.is_late = self._tape.is_late

    def note_input(self, tensor: torch.Tensor | None) -> None:
        if tensor is not None and self._context.sampling.may_copy():
            with unseen():
                values = readable(tensor)
                if values is not None and values.dtype in (torch.float16, torch.bfloat16, torch.float32):
                    self._inputs.add(values.sum(dtype=torch.float32), self._context.position.when())

    def _take_input(self, total: float, when: When) -> None:
        if not isfinite(total):
            self._context.emit(Origin(OriginKind.DATA, "the model's input", when))

    def before_backward(self, roots: Any) -> None:
        if self._context.position.backward_passes >= self._next_graph:
            self._read_graph(roots)
        if self._was_scaled:
            self._was_scaled = False
        elif len(roots) == 1:
            value = number_on_host(roots[0])
            if value is not None and isfinite(value):  # The usual case on the CPU, quickly.
                self._sum += value
                self._count += 1
            elif is_a(roots[0], torch.Tensor):
                self._record(roots[0])
        if self._wants_origin:
            self._wants_origin = False
            self._look_for_origin(roots)

    def _read_graph(self, roots: Any) -> None:
        context = self._context
        passes = context.position.backward_passes
        self._next_graph = passes + 1
        if passes >= 2 * _WHOLE_GRAPHS:
            self._next_graph += min(passes, _LONGEST_GAP) // 2 * 2  # An odd gap meets both of two losses in turn.
        self.place = here()
        is_training = self._updates.has_optimizer() or context.position.updates  # An attack or a saliency map is not.
        if is_training and context.sampling.may_copy():
            limit = _MOST_NODES if passes < _WHOLE_GRAPHS else _LAST_NODES
            blank = LossGraph(when=context.position.when(self.place), was_scaled=self._was_scaled)
            self._graphs.send(roots, limit, blank)
            if self._graphs.has_muted_term:  # Its weight may rise only late in the run, so look more often.
                self._next_graph = min(self._next_graph, passes + 1 + passes // 16 * 2)

    def _take(self, value: float, when: When) -> None:
        if isfinite(value):
            self._sum += value
            self._count += 1
            return
        self._wants_origin = self._searches.left > 0
        self._updates.look_soon()
        self._context.emit(LossNotFinite(value, when.at(self.place or here())))

    def _look_for_origin(self, roots: Any) -> None:
        """Search the graph. That waits for the device, but only in a run that has gone wrong."""
        context = self._context
        if context.sampling.may_read(self._searches):
            origin = find_origin(roots, self._ledger, context.position.when(here()))
            if origin is not None:
                context.emit(origin)

    def flush(self) -> None:
        self._inputs.flush()
        self._tape.flush()

    def take_mean(self) -> float | None:
        """Return the mean of the finite losses that have reached the host since the last call."""
        mean = self._sum / self._count if self._count else None
        self._sum = 0.0
        self._count = 0
        return mean
