"""Tells samples apart by their contents, cheaply, and the same way in every process."""

from collections.abc import Mapping
from itertools import islice
from typing import Any
from zlib import crc32

import numpy as np
import torch

from conformance.rules.samples import FINGERPRINTED

_VALUES, _PARTS, _DEPTH = 1024, 16, 4


class Describer:
    """Goes to a loader's workers. For each batch it gives the number of samples, and some samples' fingerprints.

    Each gets a second one, of its labels: the whole numbers and texts, which augmentation leaves alone.
    """

    def __init__(self, *, is_stream: bool, is_batched: bool, is_wanted: bool) -> None:
        self._is_stream, self._is_batched, self._is_wanted = is_stream, is_batched, is_wanted
        self._left = FINGERPRINTED

    def __call__(self, indices: Any, samples: Any) -> tuple[int, list[int], list[int]]:
        if not self._is_batched:
            indices, samples = [indices], [samples]
        count = len(samples) if self._is_stream else len(indices)
        if not (self._is_wanted and self._left > 0 and isinstance(samples, list)):
            return count, [], []
        if not self._is_stream:
            samples = [sample for index, sample in zip(indices, samples, strict=True) if index < FINGERPRINTED]
        self._left -= len(samples)
        labels = [crc32(_contents(_labels(sample), _DEPTH)) for sample in samples]
        return count, [crc32(_contents(sample, _DEPTH)) for sample in samples], labels


def _labels(sample: Any) -> list[Any]:
    parts = sample.values() if isinstance(sample, Mapping) else sample if isinstance(sample, list | tuple) else ()
    return [each for each in islice(parts, _PARTS) if _is_label(each)]


def _is_label(part: Any) -> bool:
    if isinstance(part, torch.Tensor):
        return part.numel() == 1 and not part.is_floating_point()
    return isinstance(part, int | str | np.integer)


def _contents(value: Any, depth: int) -> bytes:
    """Raises `TypeError` for what it cannot read: two such samples may differ in just that part."""
    if isinstance(value, torch.Tensor):
        if value.device.type != "cpu":
            raise TypeError("reading it would wait for the device")
        flat = value.detach().reshape(-1)
        value = (flat.float() if flat.dtype is torch.bfloat16 else flat).numpy()
    if isinstance(value, np.ndarray) and value.dtype != object:
        return bytes(value.reshape(-1)[:: value.size // _VALUES | 1].tobytes())
    if value is None or isinstance(value, str | bytes | int | float | np.generic):
        return repr(value).encode(errors="backslashreplace")
    if isinstance(value, list | tuple) and value and type(value[0]) in (int, float, str):
        return repr(value[:_VALUES]).encode(errors="backslashreplace")
    if depth and isinstance(value, Mapping | list | tuple):
        parts = value.values() if isinstance(value, Mapping) else value
        return b"|".join(_contents(each, depth - 1) for each in islice(parts, _PARTS))
    if depth and hasattr(value, "__dict__"):
        return _contents(vars(value), depth - 1)
    raise TypeError(type(value))


def first_tensor(value: Any, depth: int = 3) -> torch.Tensor | None:
    """It stands for a batch, or for a call's arguments."""
    if type(value) in (list, tuple) and value and type(value[0]) is torch.Tensor:  # The usual case, quickly.
        return value[0]
    if isinstance(value, torch.Tensor):
        return value
    if depth and isinstance(value, list | tuple | Mapping):
        for each in islice(value.values() if isinstance(value, Mapping) else value, _PARTS):
            if (found := first_tensor(each, depth - 1)) is not None:
                return found
    return None
