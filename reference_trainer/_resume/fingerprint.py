"""Tells whether a loader that is replayed gives the batches that it gave before."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_SAMPLES = 256


def fingerprint(batch: Any) -> int:
    """Return a checksum over a sample of the batch's values, without what is on a device or of an unknown type."""
    return checksum(sample(batch))


def checksum(sampled: Any) -> int:
    return zlib.crc32(repr(sampled).encode())


def sample(batch: Any) -> Any:
    """Return some of the batch's values as plain lists, which outlast the batch and any change to it."""
    if isinstance(batch, Mapping):
        return [sample(member) for member in batch.values()]
    if isinstance(batch, list | tuple):
        return [sample(member) for member in batch[:_SAMPLES]]
    if _is_plain_tensor(batch) or (type(batch) is np.ndarray and batch.dtype.kind in "biuf"):
        flat = batch.reshape(-1)
        step = flat.shape[0] // _SAMPLES + 1
        return (flat if step == 1 else flat[::step]).tolist()
    return batch if type(batch) in (int, float, str, bytes) else None


def _is_plain_tensor(batch: Any) -> bool:
    if type(batch) is not Tensor:
        return False
    return batch.is_cpu and batch.layout is torch.strided and not (batch.is_nested or batch.is_quantized)
