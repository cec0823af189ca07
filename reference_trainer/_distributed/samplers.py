"""Gives each rank its share of a `DataLoader`."""

from __future__ import annotations

import copy
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from reference_trainer._base.batches import map_members
from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.randomness import isolated_randomness
from reference_trainer._data.combined import CombinedLoader, holds_loaders, length_of

# These only group what their `sampler` gives. Another batch sampler may never look at its own.
_PLAIN_BATCHING = ("torch.utils.data.sampler", "torchdata.stateful_dataloader.sampler")


class Shard(DistributedSampler[Any]):
    """One rank's share of `source`, which is a sampler or a batch sampler. Only for training is it padded."""

    def __init__(self, source: Any, rank: int, size: int, seed: int, *, training: bool) -> None:
        if length_of(source) is None:
            raise MisconfigurationException(
                f"A {type(source).__name__} without a length cannot be shared out among the ranks. Give it `__len__`, "
                "or share it out yourself and pass `Trainer(use_distributed_sampler=False)`."
            )
        # The order of a user's own sampler may be what it is for, as in a curriculum.
        is_torchs = type(source).__module__ in _PLAIN_BATCHING
        super().__init__(source, size, rank, shuffle=training and is_torchs, seed=seed)
        self.sampler = source
        self._pads = training

    @property
    def generator(self) -> Any:
        """The source's generator, so that checkpoints find it."""
        return getattr(self.sampler, "generator", getattr(getattr(self.sampler, "sampler", None), "generator", None))

    def __len__(self) -> int:
        return len(range(0 if self._pads else self.rank, len(self.sampler), self.num_replicas))

    def __iter__(self) -> Iterator[Any]:
        items = self._draw()
        if not self._pads:
            return (item for item in items[self.rank :: self.num_replicas])
        positions = DistributedSampler[int](items, self.num_replicas, self.rank, self.shuffle, self.seed)
        positions.set_epoch(self.epoch)
        return (items[position] for position in positions)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        for sampler in (self.sampler, getattr(self.sampler, "sampler", None)):
            if sampler is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def _draw(self) -> Any:
        """Return all that the source gives in this epoch, drawn with a seed that the ranks have in common.

        The ranks' generators differ, and shares of different draws would overlap.
        """
        if type(self.sampler) is SequentialSampler:
            return range(len(self.sampler))
        with isolated_randomness(torch.device("cpu")):
            seed = (self.seed + self.epoch + 1) % 2**32  # Not the seed that shuffles the positions.
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            return list(self.sampler)


def shard(given: Any, rank: int, size: int, training: bool, seed: int = 0) -> Any:
    """A loader or a collection of them, with a copy in place of each `DataLoader` that can be shared out."""
    if isinstance(given, CombinedLoader):
        return given.with_loaders(shard(given.iterables, rank, size, training, seed))
    if isinstance(given, dict) or holds_loaders(given):
        return map_members(given, shard, rank, size, training, seed)
    if not isinstance(given, DataLoader) or isinstance(given.dataset, IterableDataset):
        return given
    batches: Any = given.batch_sampler
    sampler = given.sampler if batches is None else getattr(batches, "sampler", None)
    inner = getattr(sampler, "sampler", None)
    # The user has shared it out already.
    if any(hasattr(source, "num_replicas") for source in (batches, sampler, inner)):
        return given
    changes: dict[str, Any] = {"_iterator": None}
    if batches is not None and type(batches).__module__ not in _PLAIN_BATCHING:
        changes["batch_sampler"] = Shard(batches, rank, size, seed, training=training)
    else:
        changes["sampler"] = _share_of(sampler, given.dataset, rank, size, training, seed)
        if batches is not None:
            changes["batch_sampler"] = copy.copy(batches)
            changes["batch_sampler"].sampler = changes["sampler"]
    # A copy suits every subclass, whatever its `__init__` takes. `DataLoader` guards these names against `setattr`.
    loader = copy.copy(given)
    vars(loader).update(changes)
    return loader


def _share_of(sampler: Any, dataset: Any, rank: int, size: int, training: bool, seed: int) -> DistributedSampler[Any]:
    """Return the sampler of this rank's share. For a plain training loader, that is torch's own."""
    is_plain = type(sampler) in (SequentialSampler, RandomSampler) or type(sampler).__module__ == _PLAIN_BATCHING[1]
    if is_plain and not getattr(sampler, "replacement", False) and len(sampler) == length_of(dataset):
        if training:
            return DistributedSampler(dataset, size, rank, seed=seed)
        sampler = SequentialSampler(dataset)
    return Shard(sampler, rank, size, seed, training=training)
