"""What a call of `predict` has produced so far, and from which samples."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from reference_trainer._base.batches import move_to_device
from reference_trainer._data.combined import CombinedLoader
from reference_trainer._data.loader_copies import map_loaders, with_attributes

_CPU = torch.device("cpu")


class Predictions:
    """Collects the steps' results and their samples' indices.

    Hooks read this as `trainer.predict_loop`, whose names it has.
    """

    def __init__(self, *, return_predictions: bool = True, keeps_epoch: bool = False, notes_indices: bool = False):
        self.return_predictions = return_predictions
        self.epoch_batch_indices: list[list[list[int]]] = []
        """For each loader, the indices of each batch's samples."""
        self._keeps_epoch = keeps_epoch
        self._notes_indices = notes_indices
        self._outputs: list[list[Any]] = []
        self._samplers: list[_NotingSampler | None] = []
        self._batch_idx = 0

    @property
    def predictions(self) -> list[Any]:
        """Each step's result. With several loaders, there is a list of them for each."""
        return self._outputs[0] if len(self._outputs) == 1 else self._outputs

    @property
    def current_batch_indices(self) -> list[int]:
        """The indices of the current batch's samples. Empty where the loader does not tell."""
        sampler = self._samplers[len(self._outputs) - 1] if self._samplers and self._outputs else None
        return [] if sampler is None else sampler.waiting.get(self._batch_idx, [])

    def watching(self, given: Any) -> Any:
        """Return the loaders to predict from: if indices are wanted, copies that note them."""
        if not self._notes_indices:
            return given
        watched = map_loaders(given, _noting)
        in_sequence = isinstance(watched, CombinedLoader) and watched.mode == "sequential"
        loaders = watched.flattened if in_sequence else [watched]
        samplers = (getattr(loader, "batch_sampler", None) for loader in loaders)
        self._samplers = [sampler if isinstance(sampler, _NotingSampler) else None for sampler in samplers]
        if None in self._samplers:
            warnings.warn("Only a `DataLoader` that batches by index can give `batch_indices`.", stacklevel=1)
        return watched

    def begin_loader(self) -> None:
        self._outputs.append([])
        self.epoch_batch_indices.append([])
        self._batch_idx = 0

    def end_batch(self, outputs: Any) -> None:
        if self.return_predictions or self._keeps_epoch:
            self._outputs[-1].append(move_to_device(outputs, _CPU))
        if self._samplers and (sampler := self._samplers[len(self._outputs) - 1]) is not None:
            indices = sampler.waiting.pop(self._batch_idx, [])
            if self._keeps_epoch:
                self.epoch_batch_indices[-1].append(indices)
        self._batch_idx += 1

    def release(self) -> list[Any] | None:
        """End the call, and give what `predict` returns. The trainer keeps the results only if they are returned."""
        predictions = self.predictions if self.return_predictions and self._outputs else None
        if predictions is None:
            self._outputs = []
        self._samplers = []
        self.epoch_batch_indices = []
        return predictions


class _NotingSampler:
    """Wraps a batch sampler, and notes the indices that it gives.

    Workers ask for batches ahead of the steps, so each batch's indices wait under its number.
    """

    def __init__(self, source: Any) -> None:
        self.source = source
        self.waiting: dict[int, list[int]] = {}

    def __iter__(self) -> Iterator[Any]:
        for batch_idx, indices in enumerate(self.source):
            self.waiting[batch_idx] = indices
            yield indices

    def __len__(self) -> int:
        return len(self.source)

    def __getattr__(self, name: str) -> Any:
        if name == "source" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.source, name)


def _noting(loader: Any) -> Any:
    if (
        not isinstance(loader, DataLoader)
        or loader.batch_sampler is None
        or isinstance(loader.dataset, IterableDataset)
    ):
        return loader
    return with_attributes(loader, batch_sampler=_NotingSampler(loader.batch_sampler))
