"""Finds out which random generators a loader's workers draw from, and which the training process does."""

from collections import deque
from functools import partial

from conformance.watching.events import Pass
from conformance.watching.gauges.generators import before_first_fetch, global_states
from conformance.watching.measures.samples import Draws, OwnDraws, WorkerDraws
from conformance.watching.runtime.context import Context
from conformance.watching.sensors.loaders import OpenPass
from spec.profiling.loaders import Fetch, Meter

_PASSES = 4
"""In so many of a dataset's passes, the workers look at their generators."""
_MOST_PASSES = 32
_SECOND_LOOK = 3
"""By this batch, a whole step has come after the first look, even if a trainer fetches ahead."""


class OwnDrawGauge:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._passes_left = _MOST_PASSES
        self._at_first_batch: dict[Pass, dict[str, int]] = {}

    def note_batch(self, opened: OpenPass) -> bool:
        """Return whether the pass's next batch is wanted too."""
        facts = opened.loader
        is_due = facts.stage in (None, "train") and opened.source.passes <= _PASSES and self._passes_left
        if opened.pulled == 1 and is_due:
            self._passes_left -= 1
            self._at_first_batch[facts] = global_states()
        elif opened.pulled >= _SECOND_LOOK and (before := self._at_first_batch.pop(facts, None)) and opened.is_trained:
            now = global_states()
            self._context.emit(OwnDraws(facts, {name: state for name, state in before.items() if state != now[name]}))
        return facts in self._at_first_batch


class DrawGauge:
    def __init__(self, context: Context) -> None:
        self.arrived: deque[tuple[OpenPass, Fetch]] = deque(maxlen=256)
        """Any thread may receive a worker's batch, and only the watched one may emit."""
        self._context = context

    def note_meter(self, opened: OpenPass, meter: Meter) -> None:
        facts = opened.loader
        if facts.workers and facts.stage in (None, "train") and opened.source.passes <= _PASSES:
            meter.before_first_fetch = before_first_fetch
            meter.listeners.append(partial(self._keep, opened))

    def _keep(self, opened: OpenPass, fetch: Fetch) -> None:
        if fetch.first_fetch and fetch.nth_pass == 1:  # Workers that persist go on with their generators.
            self.arrived.append((opened, fetch._replace(indices=None)))

    def emit_arrived(self) -> None:
        """Emit what has come for passes that are known to train."""
        for _ in range(len(self.arrived)):
            opened, fetch = self.arrived.popleft()
            if opened.is_trained:
                generators = tuple(Draws(*fields) for fields in fetch.first_fetch)
                self._context.emit(WorkerDraws(opened.loader, fetch.worker or 0, generators))
            elif not opened.is_over:
                self.arrived.append((opened, fetch))
