"""Takes the run's pulse: loss, rate, gradient norm, step time and memory. Pulses get rarer as the run goes on."""

import os
from collections.abc import Callable
from math import inf
from time import perf_counter
from typing import Any

import psutil
import torch

from conformance.watching.chronicle import Chronicle
from conformance.watching.gauges.census import CensusGauge
from conformance.watching.gauges.hoards import KeptGraphs, find_hoards
from conformance.watching.gauges.losses import LossGauge
from conformance.watching.gauges.scaling import ScalingGauge
from conformance.watching.gauges.updates import UpdateGauge
from conformance.watching.measures.course import Pulse
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.courier import Courier

_LONGEST_GAP = 251
"""In backward passes."""
_PASSES_PER_REVIEW = 8
_SUSPICIOUS_GROWTH = 48 * 2**20
"""Once memory has grown by so many bytes, or by twice as much as at the last search, the variables are searched."""
_SETTLED_AFTER = 16
_MOST_SEARCHES = 4


class PulseGauge:
    """Emits a `Pulse` at some backward passes, and keeps them for the report.

    `review` has the checks look for failures to announce.
    """

    def __init__(
        self,
        context: Context,
        courier: Courier,
        losses: LossGauge,
        updates: UpdateGauge,
        census: CensusGauge,
        scaling: ScalingGauge,
        review: Callable[[], None],
    ) -> None:
        self.chronicle = Chronicle()
        self._context = context
        self._courier = courier
        self._losses = losses
        self._updates = updates
        self._census = census
        self._scaling = scaling
        self._review = review
        self._graphs = KeptGraphs()
        self._process = psutil.Process()
        self._next_pulse = 0
        self._next_review = 0
        self._steps = 0
        self._step = 0
        """As the position counts it."""
        self._step_began = 0.0
        self._quickest = inf
        self._pulsed_at = (0, 0.0)
        """The number of steps, and when the latest of them began."""
        self._settled_memory = 0
        self._searched_growth = 0
        self._searches_left = _MOST_SEARCHES
        self._has_searched_for_graphs = False

    def before_backward(self, roots: Any) -> None:
        position = self._context.position
        if position.step != self._step:
            now = perf_counter()
            if self._steps and now - self._step_began < self._quickest:
                self._quickest = now - self._step_began
            self._step = position.step
            self._step_began = now
            self._steps += 1
        passes = position.backward_passes
        if passes >= self._next_pulse:
            self._next_pulse = passes + min(_LONGEST_GAP, max(1, passes // 16))
            self.take()
            self._graphs.mark(roots, passes, position.when(self._losses.place))
            if passes >= self._next_review:
                self._next_review = passes + min(2 * _LONGEST_GAP, max(_PASSES_PER_REVIEW, passes // 4))
                self._review()

    def take(self, *, is_last: bool = False) -> None:
        context = self._context
        position = context.position
        self._losses.flush()
        self._scaling.flush()
        self._courier.deliver_arrived()
        steps_before, began_before = self._pulsed_at
        step_seconds = None
        if self._steps > steps_before > 0:
            step_seconds = (self._step_began - began_before) / (self._steps - steps_before)
        self._pulsed_at = self._steps, self._step_began
        oldest = self._graphs.oldest()
        gradient_norm = self._scaling.norm_before_clipping
        pulse = Pulse(
            self._steps + is_last,
            position.backward_passes,
            position.when(self._losses.place),
            has_optimizer=self._updates.has_optimizer(),
            loss=self._losses.take_mean(),
            rate=self._updates.rate(),
            gradient_norm=self._census.gradient_norm if gradient_norm is None else gradient_norm,
            step_seconds=step_seconds,
            quickest_step_seconds=None if self._quickest == inf else self._quickest,
            memory=self._memory(),
            oldest_graph=None if oldest is None else oldest.when,
            oldest_graph_age=0 if oldest is None else position.backward_passes - oldest.passes,
        )
        self._quickest = inf
        if not is_last:
            self._search_if_due(pulse)
        self.chronicle.note(pulse)
        context.emit(pulse)

    def _memory(self) -> int:
        if self._process.pid != os.getpid():
            self._process = psutil.Process()
        on_device = torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0
        return int(self._process.memory_info().rss) + on_device

    def _search_if_due(self, pulse: Pulse) -> None:
        if pulse.backward_passes <= _SETTLED_AFTER:
            self._settled_memory = pulse.memory
        growth = pulse.memory - self._settled_memory
        has_grown = growth > max(_SUSPICIOUS_GROWTH, 2 * self._searched_growth) and self._searches_left > 0
        if has_grown:
            self._searched_growth = growth
            self._searches_left -= 1
        keeps_graphs = pulse.oldest_graph is not None and not self._has_searched_for_graphs
        self._has_searched_for_graphs |= keeps_graphs
        if has_grown or keeps_graphs:
            call = self._context.position.call
            for hoard in find_hoards(None if call is None else call.model, self._steps):
                self._context.emit(hoard)
