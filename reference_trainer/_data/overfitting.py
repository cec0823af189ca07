"""Makes loaders give the same batches in every epoch, for `overfit_batches`."""

import copy
import warnings
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._data.loader_copies import map_loaders, with_attributes


def unshuffled(given: Any) -> Any:
    """A loader or a collection of them, with a copy in place of each `DataLoader` that does not go in order."""
    return map_loaders(given, _in_order)


def _in_order(loader: Any) -> Any:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return loader
    batches: Any = loader.batch_sampler
    sampler = loader.sampler if batches is None else getattr(batches, "sampler", None)
    if sampler is None:
        warnings.warn(
            f"`overfit_batches` cannot turn off the shuffling of a {type(batches).__name__}, which has no `sampler`.",
            stacklevel=1,
        )
    if sampler is None or isinstance(sampler, SequentialSampler):
        return loader
    if isinstance(sampler, DistributedSampler):
        sampler = copy.copy(sampler)
        sampler.shuffle = False
    elif batches is None and hasattr(sampler, "batch_size"):
        raise MisconfigurationException(
            f"`overfit_batches` cannot put a {type(sampler).__name__} in order, since it makes the batches too. Use "
            "`limit_train_batches`, and a loader that does not shuffle."
        )
    else:
        warnings.warn("`overfit_batches` turns the loader's shuffling off.", stacklevel=1)
        sampler = SequentialSampler(loader.dataset)  # type: ignore[arg-type]
    if batches is not None:
        batches = copy.copy(batches)
        batches.sampler = sampler
    return with_attributes(loader, sampler=sampler, batch_sampler=batches)
