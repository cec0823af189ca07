"""Real `DataLoader`s that write each `iter()`, and each sample taken from their dataset, to the ledger."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, IterableDataset, SequentialSampler

from conformance.ledger import Ledger
from conformance.probes.batches import as_tuple, collate_unevenly, make_sample
from conformance.scenario import Loader
from conformance.trace import BatchId, Kind


class _Samples:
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


class _Indexed(_Samples, Dataset[Any]):
    def __len__(self) -> int:
        return self.loader.batches

    def __getitem__(self, number: int) -> Any:
        return self.pull(number)


class _Unsized(_Samples, IterableDataset[Any]):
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


class _EpochSampler(SequentialSampler):
    def set_epoch(self, epoch: int) -> None:
        assert isinstance(self.data_source, _Samples)
        self.data_source.note(Kind.SET_EPOCH, epoch=epoch)


class _DistributedSampler(DistributedSampler[int]):
    def set_epoch(self, epoch: int) -> None:
        assert isinstance(self.dataset, _Samples)
        self.dataset.note(Kind.SET_EPOCH, epoch=epoch)


class _EpochBatchSampler(BatchSampler):
    """A user's own. It takes the arguments of torch's, so that a trainer can build it again around another sampler."""

    def set_epoch(self, epoch: int) -> None:
        samples: Any = getattr(self.sampler, "data_source", None) or getattr(self.sampler, "dataset", None)
        if isinstance(samples, _Samples):
            samples.note(Kind.SET_EPOCH, epoch=epoch)


class _WatchedLoader(DataLoader[Any]):
    dataset: Any

    def __iter__(self) -> Any:
        self.dataset.note(Kind.ITER)
        return super().__iter__()


class _StatefulLoader(_WatchedLoader):
    def state_dict(self) -> dict[str, int]:
        return {"upcoming": self.dataset.upcoming % self.dataset.loader.batches}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.dataset.upcoming, self.dataset.resuming = state["upcoming"], True


class _OwnArgumentsLoader(_WatchedLoader):
    """A trainer that builds a loader again, to shard it, has to pass what this one was given."""

    def __init__(self, label: str, samples: Any, **options: Any) -> None:
        super().__init__(options.pop("dataset", samples), **options)
        self.label, self.samples = label, samples


def build_loader(ledger: Ledger, loader: Loader, stage: str, position: int, made_at: int) -> DataLoader[Any]:
    is_iterable_style = loader.claims or loader.stream or loader.stateful
    kind = _Unsized if not loader.sized else _Sized if is_iterable_style else _Indexed
    dataset: Any = kind(ledger, loader, stage, position, made_at)
    sampler: Any = _EpochSampler(dataset) if loader.epoch_sampler else None
    if loader.distributed:
        sampler = _DistributedSampler(dataset, num_replicas=1, rank=0, shuffle=False)
    collate = collate_unevenly if ledger.scenario.logs == "no batch size" else None
    options: dict[str, Any] = {"sampler": sampler, "batch_size": ledger.scenario.batch_size}
    if loader.batch_sampler == "own":
        options = {"batch_sampler": _EpochBatchSampler(SequentialSampler(dataset), 1, drop_last=False)}
    elif loader.batch_sampler == "torch":
        options = {"batch_sampler": BatchSampler(_EpochSampler(dataset), 1, drop_last=False)}
    options |= {"num_workers": loader.workers, "persistent_workers": loader.persistent_workers, "collate_fn": collate}
    if loader.subclass:
        return _OwnArgumentsLoader("own", dataset, **options)
    return (_StatefulLoader if loader.stateful else _WatchedLoader)(dataset, **options)


def watching_other_loaders() -> AbstractContextManager[Any]:
    """Also writes down each `iter()` of a `DataLoader` that the trainer built around one of the suite's datasets."""
    start = DataLoader.__iter__

    def watched(loader: DataLoader[Any]) -> Any:
        if isinstance(loader.dataset, _Samples) and not isinstance(loader, _WatchedLoader):
            loader.dataset.note(Kind.ITER)
        return start(loader)

    return patch.object(DataLoader, "__iter__", watched)
