"""Torchmetrics, whose `compute` calls get rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from conformance.watching.integration import Integration
from conformance.watching.runtime.guard import Observer
from spec.profiling.metrics import time_metrics


class Torchmetrics(Integration):
    modules = ("torchmetrics",)

    def attach(self, module: ModuleType) -> None:
        time_metrics(self.context.patcher, self._span)

    @contextmanager
    def _span(self, row: str) -> Iterator[None]:
        spans = self.context.spans
        observer = Observer(self.context.guard, lambda *_: spans.start(row), spans.stop)
        token = observer.before((), {})
        try:
            yield
        finally:
            if token is not None:
                observer.after(token, None, None)
