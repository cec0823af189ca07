"""Has a loader's workers say which random generators they draw from."""

from collections import deque
from functools import partial

from conformance.watching.gauges.generators import before_first_fetch
from conformance.watching.measures.samples import Draws, WorkerDraws
from conformance.watching.runtime.context import Context
from conformance.watching.sensors.loaders import OpenPass
from spec.profiling.loaders import Fetch, Meter

_PASSES = 4
"""In so many of a dataset's passes, the workers look at their generators."""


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
