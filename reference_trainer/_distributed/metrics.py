"""Combines logged values across ranks, at moments that all of them reach. Reading a metric never communicates."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._distributed import job, tensors
from reference_trainer._distributed.host_group import HostGroup
from reference_trainer._distributed.parallelism import Parallelism
from reference_trainer._metrics.objects import metric_objects
from reference_trainer._metrics.series import Options, Series
from reference_trainer._metrics.store import Collection, MetricStore
from spec import Registry


class _Part(NamedTuple):
    """One rank's contribution to an epoch value: its sums, or else the name of its torchmetrics object."""

    hook: str
    options: Options
    sums: tuple[float, int] | None
    attribute: str | None
    blanks: dict[str, Tensor]
    """For each list that the object concatenates: no samples, of the type and shape that the list holds."""
    lengths: dict[str, int]
    """For each other list. Torchmetrics gathers those entry by entry."""


class SharedMetrics:
    """Makes the values that `self.log` is asked to synchronise the same on all ranks."""

    def __init__(self, ranks: HostGroup, store: MetricStore, parallelism: Parallelism, registry: Registry) -> None:
        self._store = store
        self._module = parallelism.module
        self._parallelism = parallelism
        self._registry = registry
        self._ranks = ranks
        self._warned = ranks.rank > 0

    def logged(self, series: Series, sync_dist: bool, group: Any, rank_zero_only: bool) -> None:
        """Follow up a call of `self.log`."""
        ranks = self._ranks
        collection = self._store.collection
        call = f"`self.log({series.name!r})`"
        if group is not None and group.size() < ranks.size and group is not self._parallelism.data_group:
            raise MisconfigurationException(f"{call}: `sync_dist_group` is not supported. Log what `reduce` returns.")
        is_shared = sync_dist if series.metric is None else getattr(series.metric, "sync_on_compute", True)
        series.shared = is_shared and not rank_zero_only
        series.settled = None
        if ranks.failed:
            return
        if not series.shared:
            if series.on_epoch and series.metric is None and not (collection.training or collection.epoch_over):
                self._warn_once(call, unless=rank_zero_only)
        elif series.on_epoch and collection.epoch_over:
            series.settle(self._gather(call, series.sums()) if series.metric is None else [])
        elif series.on_step and series.metric is None and not ranks.uneven:
            value = series.step_value()
            assert value is not None
            value = value.to(self._module.device)  # One rank may have logged float64, and another not.
            if self._parallelism.peers > 1 and not collection.training:
                ranks.meet(call)  # A rank that is still evaluating may need this one's weights.
            reduced = tensors.reduce(ranks, value.double(), self._parallelism.data_group, series.meaning[4], call)
            series.replace_latest(reduced.to(value.dtype))

    def end_epoch(self, collection: Collection) -> None:
        """Settle each shared epoch value from all ranks' parts of it.

        A rank without batches has logged nothing, and takes part all the same.
        """
        attributes = {id(layer): name for name, layer in self._module.named_modules()}
        own = {
            key: _Part(
                series.hook.key,
                series.meaning,
                series.sums() if series.metric is None else None,
                attributes.get(id(series.metric)),
                *_describe_lists(series.metric),
            )
            for key, series in collection.series.items()
            if series.shared and series.on_epoch
        }
        merged = defaultdict(list)
        for parts in self._gather("the end of an epoch", own):
            for key, part in parts.items():
                merged[key].append(part)
        for key, found in merged.items():
            _, name, dataloader_idx = key
            self._require_equal_lists(name, found)
            if key not in own:
                collection.adopt(name, self._stand_in(name, dataloader_idx, found[0]))
            collection.series[key].settle([part.sums for part in found if part.sums is not None])

    @property
    def _data_size(self) -> int:
        return self._ranks.size // self._parallelism.peers

    def _gather(self, occasion: str, value: Any) -> list[Any]:
        """Return one value for each share of the data."""
        return self._ranks.gather(occasion, value)[:: self._parallelism.peers]

    def _stand_in(self, name: str, dataloader_idx: int | None, part: _Part) -> Series:
        """Return an empty series for a value that only other ranks have logged."""
        series = Series(self._registry.hook(part.hook), name, part.options, dataloader_idx)
        if part.sums is None and part.attribute is None:
            raise MisconfigurationException(
                f"Rank {self._ranks.rank} has not logged {name!r}, but has to help compute it. "
                "Make that torchmetrics object an attribute of the module."
            )
        if part.attribute is not None:
            series.metric = self._module.get_submodule(part.attribute)
            for state, blank in part.blanks.items():  # Gloo aborts the process if the ranks' types differ.
                getattr(series.metric, state).append(blank.to(series.metric.device))
        return series

    def _require_equal_lists(self, name: str, parts: list[_Part]) -> None:
        lengths = parts[0].lengths
        if any(part.lengths != lengths for part in parts) or (any(lengths.values()) and len(parts) < self._data_size):
            raise MisconfigurationException(
                f"The torchmetrics object of {name!r} needs as many entries on every rank, and the shards differ in "
                "size. Give the loader a `DistributedSampler`, which pads."
            )

    def _warn_once(self, call: str, *, unless: bool) -> None:
        if not (self._warned or unless) and self._data_size > 1:
            self._warned = True
            warnings.warn(f"{call} covers only this rank's samples. Pass `sync_dist=True` for all.", stacklevel=4)


@contextmanager
def kept_local(module: nn.Module) -> Iterator[None]:
    """In this block, the module's torchmetrics objects do not communicate.

    That is for a one-device run after a distributed one, whose process group they would go on using.
    """
    found = list(metric_objects(module).values()) if job.is_open() else []
    before = [metric.distributed_available_fn for metric in found]
    for metric in found:
        metric.distributed_available_fn = bool  # Gives `False`, and can be pickled.
    try:
        yield
    finally:
        for metric, function in zip(found, before, strict=True):
            metric.distributed_available_fn = function


def _describe_lists(metric: Any) -> tuple[dict[str, Tensor], dict[str, int]]:
    """Return `_Part.blanks` and `_Part.lengths` for a torchmetrics object, or for `None`."""
    blanks = {}
    lengths = {}
    for name, state in ({} if metric is None else metric.metric_state).items():
        if not isinstance(state, list):
            continue
        if getattr(metric._reductions[name], "__name__", None) != "dim_zero_cat":  # noqa: SLF001
            lengths[name] = len(state)
        elif state:
            blanks[name] = state[0].new_empty((0, *state[0].shape[1:]), device="cpu")
    return blanks, lengths
