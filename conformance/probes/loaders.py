"""Real `DataLoader`s that write each `iter()`, and each sample taken from their dataset, to the ledger."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
    WeightedRandomSampler,
    default_collate,
)

from conformance.ledger import Ledger
from conformance.probes.batches import as_tuple, collate_unevenly, make_sample
from conformance.probes.containers import collate_into
from conformance.probes.own_loaders import BatchSamplerWithArguments, DescendingSampler, WatchedLoader, build_subclass
from conformance.scenario import Loader
from conformance.trace import BatchId, Kind


class _Samples:
    """The part that all datasets share: it makes samples, and writes to the ledger."""

    def __init__(self, ledger: Ledger, loader: Loader, stage: str, position: int, made_at: int) -> None:
        self.ledger = ledger
        self.loader = loader
        self.stage = stage
        self.position = position
        self.made_at = made_at

    def pull(self, number: int) -> Any:
        batch_id = BatchId(self.stage, self.position, number)
        if number == self.loader.fails_at:
            raise OSError("planted in the dataset")
        self.ledger.add(Kind.PULL, self.stage, batch=batch_id, seconds=self.ledger.planted_delay)
        self.ledger.pause()
        sample = make_sample(batch_id, self.made_at)
        return as_tuple(sample) if self.ledger.capabilities.batches == "tuple" else sample

    def note(self, kind: Kind, **data: Any) -> None:
        self.ledger.add(kind, self.stage, loader=self.position, **data)

    def note_start(self, label: str | None) -> None:
        """`label` is the loader's own argument, if its class has one."""
        self.note(Kind.ITER, label=label)


class _Indexed(_Samples, Dataset[Any]):
    def __len__(self) -> int:
        return self.loader.batches

    def __getitem__(self, number: int) -> Any:
        return self.pull(number)


class _Unsized(_Samples, IterableDataset[Any]):
    """A stream. It starts again with each pass, unless its loader is to go on or has been given a state."""

    upcoming = 0
    resuming = False

    def __iter__(self) -> Iterator[Any]:
        if not (self.loader.stream or self.resuming):
            self.upcoming = 0
        while self.upcoming < self.loader.batches:
            self.resuming = False
            self.upcoming += 1
            yield self.pull(self.upcoming - 1)
        self.resuming = False


class _Sized(_Unsized):
    def __len__(self) -> int:
        return self.loader.claims or self.loader.batches


class _KnowsEpoch:
    """Notes each `set_epoch`, and the epoch that a pass would be shuffled by. Workers draw before any step runs."""

    _told: int | None = None

    def set_epoch(self, epoch: int) -> None:
        self._told = epoch
        self._note(Kind.SET_EPOCH)

    def __iter__(self) -> Any:
        self._note(Kind.SAMPLING)
        return super().__iter__()  # type: ignore[misc]

    def _note(self, kind: Kind) -> None:
        sampler = getattr(self, "sampler", self)
        samples = getattr(sampler, "data_source", None) or getattr(sampler, "dataset", None)
        if isinstance(samples, _Samples):
            samples.note(kind, epoch=self._told)


class _EpochSampler(_KnowsEpoch, SequentialSampler):
    pass


class _DistributedSampler(_KnowsEpoch, DistributedSampler[int]):
    pass


class _EpochBatchSampler(_KnowsEpoch, BatchSampler):
    """A user's own. It takes the arguments of torch's, so that a trainer can build it again around another sampler."""


class _StatefulLoader(WatchedLoader):
    if not TYPE_CHECKING:
        __init__ = DataLoader.__init__  # As in `WatchedLoader`.

    def state_dict(self) -> dict[str, int]:
        return {"upcoming": self.dataset.upcoming % self.dataset.loader.batches}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.dataset.upcoming = state["upcoming"]
        self.dataset.resuming = True


def build_loader(ledger: Ledger, loader: Loader, stage: str, position: int, made_at: int) -> Any:
    """Return a real loader that is as `loader` describes. `position` is its place among the stage's loaders."""
    kind: type[_Samples] = _Sized if loader.sized else _Unsized
    if loader.is_indexed:
        kind = _Indexed
    dataset: Any = kind(ledger, loader, stage, position, made_at)
    collate: Any = collate_unevenly if ledger.scenario.logs == "no batch size" else None
    if ledger.scenario.container:
        collate = partial(collate_into, ledger.scenario.container, collate or default_collate)
    options = _sampling(loader, dataset, ledger.scenario.batch_size)
    options |= {"num_workers": loader.workers, "persistent_workers": loader.persistent_workers, "collate_fn": collate}
    if loader.subclass:
        return build_subclass(loader.subclass, dataset, options)
    return (_StatefulLoader if loader.stateful else WatchedLoader)(dataset, **options)


def _sampling(loader: Loader, dataset: Any, batch_size: int) -> dict[str, Any]:
    """Return the arguments of `DataLoader` that decide which samples make each batch."""
    match loader.batch_sampler:
        case "own":
            return {"batch_sampler": _EpochBatchSampler(SequentialSampler(dataset), 1, drop_last=False)}
        case "torch":
            return {"batch_sampler": BatchSampler(_EpochSampler(dataset), 1, drop_last=False)}
        case "with arguments":
            descending = loader.order == "descending"
            return {"batch_sampler": BatchSamplerWithArguments(SequentialSampler(dataset), 1, descending)}
    sampler: Any = _EpochSampler(dataset) if loader.epoch_sampler else None
    if loader.distributed:
        sampler = _DistributedSampler(dataset, num_replicas=1, rank=0, shuffle=False)
    elif loader.order == "descending":
        sampler = DescendingSampler(dataset)
    elif loader.order == "weighted":
        sampler = WeightedRandomSampler([1.0] * loader.batches, loader.batches, replacement=False)
    elif loader.order == "shuffled":
        return {"shuffle": True, "batch_size": batch_size}
    return {"sampler": sampler, "batch_size": batch_size}


def watching_other_loaders() -> AbstractContextManager[Any]:
    """Note each `iter()` of a `DataLoader` that the trainer itself has built around one of the suite's datasets."""
    start = DataLoader.__iter__

    def watched(loader: DataLoader[Any]) -> Any:
        if isinstance(loader.dataset, _Samples) and not isinstance(loader, WatchedLoader):
            loader.dataset.note_start(None)
        return start(loader)

    return patch.object(DataLoader, "__iter__", watched)
