"""Reads the value that a callback or a scheduler watches."""

import torch
from torch import Tensor

from reference_trainer._base.ranks import OneRank
from reference_trainer._metrics.store import MetricStore


def first_ranks_score(metrics: MetricStore, ranks: OneRank, monitor: str) -> Tensor | None:
    """Return the first rank's value, so that all ranks act alike on one that was logged without `sync_dist`."""
    value = metrics.publish().callback.get(monitor)
    score = None if value is None else torch.as_tensor(value).detach().squeeze().to("cpu", copy=True)
    return ranks.from_first(f"a check of {monitor!r}", score)


def explain_missing(watcher: object, monitor: str | None, metrics: MetricStore) -> str:
    return (
        f"{type(watcher).__name__} monitors {monitor!r}, which has not been logged. "
        f"Log it, or set `monitor` to one of {list(metrics.publish().callback)}."
    )
