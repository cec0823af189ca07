"""Tells samples apart by their contents, cheaply, and the same way in every process."""

from collections import UserDict
from itertools import islice
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import torch

from conformance.watching.events import BatchMade
from conformance.watching.runtime.static import attributes_of, is_a, is_one_of, module_of, parts_of
from conformance.watching.runtime.tensors import MOST_PARTS, copy_some_values, device_of, read, shape_of
from conformance.watching.runtime.torch_private import without_overrides

_VALUES = 1024
_DEPTH = 4
_SCALARS = (str, bytes, int, float, bool, type(None))


class Description(NamedTuple):
    """The fields of a `BatchMade` that only the process with the samples knows."""

    samples: int
    indices: tuple[int, ...] = ()
    fingerprints: tuple[int, ...] = ()
    labels: tuple[int, ...] = ()


class Describer:
    """Goes to a loader's workers, and describes each batch's samples there."""

    def __init__(self, *, is_stream: bool, is_batched: bool) -> None:
        self._is_stream = is_stream
        self._is_batched = is_batched
        self._left = BatchMade.FINGERPRINTED

    def __call__(self, drawn: Any, samples: Any) -> tuple[Any, ...] | None:
        if not self._is_batched:
            samples = [samples]
        if type(samples) is not list:
            return None
        count = len(samples)
        if self._left <= 0:
            return (count,)
        indices: tuple[int, ...] = ()
        if not self._is_stream:
            pairs = zip(indices_of(drawn, is_batched=self._is_batched), samples, strict=True)
            low = [(index, sample) for index, sample in pairs if index < BatchMade.FINGERPRINTED]
            indices = tuple(index for index, _ in low)
            samples = [sample for _, sample in low]
        self._left -= len(samples)
        fingerprints = tuple(crc32(_contents(sample, _DEPTH)) for sample in samples)
        labels = tuple(crc32(_contents(_labels(sample), _DEPTH)) for sample in samples)
        return count, indices, fingerprints, labels


def indices_of(drawn: Any, *, is_batched: bool) -> tuple[int, ...]:
    """Return what a sampler drew as numbers, or nothing: a dataset's keys can be anything."""
    keys = _numbers(drawn) if is_batched else [drawn]
    if not is_a(keys, list) and not is_a(keys, tuple):
        return ()
    numbers = tuple(key if type(key) is int else _numbers(key) for key in parts_of(keys))
    return numbers if all(type(number) is int for number in numbers) else ()


def _numbers(value: Any) -> Any:
    if type(value) is range:
        return list(value)
    if type(value) is np.ndarray or (is_a(value, np.integer) and module_of(type(value)) == "numpy"):
        return value.tolist()
    if type(value) is torch.Tensor and device_of(value).type == "cpu":
        with without_overrides():
            return value.tolist()
    return value


def _labels(sample: Any) -> list[Any]:
    if is_a(sample, UserDict):
        sample = attributes_of(sample).get("data")
    return [part for part in islice(parts_of(sample) or (), MOST_PARTS) if _is_label(part)]


def _is_label(part: Any) -> bool:
    if is_a(part, torch.Tensor):
        shape = shape_of(part)
        with without_overrides():
            return shape is not None and shape.numel() == 1 and not part.is_floating_point()
    return is_one_of(type(part), int, bool, str) or is_a(part, np.integer)


def _contents(value: Any, depth: int) -> bytes:
    """Raise `TypeError` for what cannot be read: two such samples may differ in just that part."""
    kind = type(value)
    if is_one_of(kind, *_SCALARS):
        return repr(value).encode(errors="backslashreplace")
    if is_a(value, torch.Tensor):
        return _contents_of_tensor(value)
    if is_a(value, np.ndarray) or is_a(value, np.generic):
        array = np.asarray(value)
        if array.dtype != object:
            return bytes(array.flat[:: array.size // _VALUES | 1].tobytes())
    elif (parts := parts_of(value)) is not None and depth:
        items = list(islice(parts, _VALUES))
        if all(is_one_of(type(item), *_SCALARS) for item in items):
            return repr(items).encode(errors="backslashreplace")
        return b"|".join(_contents(item, depth - 1) for item in items[:MOST_PARTS])
    elif depth and attributes_of(value):
        return _contents(attributes_of(value), depth - 1)
    raise TypeError(kind)


def _contents_of_tensor(tensor: torch.Tensor) -> bytes:
    shape = shape_of(tensor)
    if shape is not None and not shape.numel():
        return b""
    values = copy_some_values(tensor, _VALUES) if device_of(tensor).type == "cpu" else None
    if values is None:
        raise TypeError("it is not dense, or reading it would wait for the device")
    return np.array(read(values)).tobytes()
