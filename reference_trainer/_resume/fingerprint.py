"""Tells whether a loader that is replayed gives the batches that it gave before."""

import zlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

_SAMPLES = 256
_COPIED_WHOLE = 1024
"""To copy a tensor of up to this many elements is quicker than to pick some of them."""


def fingerprint(batch: Any) -> int:
    """Return a checksum over a sample of the batch's values, without what is on a device or of an unknown type."""
    return deferred_fingerprint(batch)()


def deferred_fingerprint(batch: Any) -> Callable[[], int]:
    """Take the sample now, and return what gives its checksum. That costs more, and is often never asked for."""
    return partial(_checksum, _sample(batch))


def _checksum(sampled: Any) -> int:
    return zlib.crc32(repr(_as_lists(sampled)).encode())


def _sample(batch: Any) -> Any:
    """Return copies of some of the batch's values, which outlast the batch and any change to it."""
    if _is_plain_tensor(batch):
        if batch.numel() <= _COPIED_WHOLE and not batch.requires_grad:
            return batch.clone()
        return _spread_over(batch)
    if isinstance(batch, list | tuple):
        return [_sample(member) for member in batch[:_SAMPLES]]
    if isinstance(batch, Mapping):
        return [_sample(member) for member in batch.values()]
    if type(batch) is np.ndarray and batch.dtype.kind in "biuf":
        return _spread_over(batch)
    return batch if type(batch) in (int, float, str, bytes) else None


def _spread_over(array: Any) -> Any:
    """Return at most `_SAMPLES` of the elements, at even steps, as a list."""
    flat = array.reshape(-1)
    return flat[:: flat.shape[0] // _SAMPLES + 1].tolist()


def _as_lists(sampled: Any) -> Any:
    if type(sampled) is list:
        return [_as_lists(member) for member in sampled]
    if isinstance(sampled, Tensor):
        return _spread_over(sampled)
    return sampled


def _is_plain_tensor(batch: Any) -> bool:
    if type(batch) is not Tensor:
        return False
    return batch.is_cpu and batch.layout is torch.strided and not (batch.is_nested or batch.is_quantized)
