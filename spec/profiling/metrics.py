"""Gives each torchmetrics `compute()` a span.

A metric binds its `compute` when it is made, which may be long before profiling starts. What it looks up on each call
is `sync_context`, which encloses the computation and the exchange between ranks.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from spec.profiling.patches import Patches, looking_like

Span = Callable[[str], AbstractContextManager[Any]]


def time_metrics(patches: Patches, span: Span) -> None:
    """Put each metric's `compute` in a span, if torchmetrics has been imported."""
    metric = getattr(sys.modules.get("torchmetrics"), "Metric", None)
    if metric is None:
        return
    original = metric.sync_context
    is_compiling = sys.modules["torch"].compiler.is_compiling

    @contextmanager
    def timed(name: str, context: AbstractContextManager[Any]) -> Iterator[None]:
        with span(name), context:
            yield

    def sync_context(self: Any, *args: Any, **kwargs: Any) -> Any:
        context = original(self, *args, **kwargs)
        return context if is_compiling() else timed(f"[Metric]{type(self).__name__}.compute", context)

    patches.set(metric, "sync_context", looking_like(original, sync_context))
