"""Looks at NumPy arrays, tensors and data frames without keeping their contents."""

import hashlib
import importlib
import zlib
from functools import lru_cache
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

PROBES = 1024
"""Of a large array, this many elements are compared. A shuffle moves nearly all of them."""
_MOST_CHECKED_BYTES = 2**26
_MOST_CHECKED_TABLE_BYTES = 2**24
_MOST_CHECKED_BYTES_IN_ALL = 2**27
_LONGEST_NARROW_ROW = 256
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

Numbers = tuple[bytes, str, str, tuple[int, ...]]
"""An array's bytes, the type that they are stored in, the array's own type, and its shape."""


class Allowance:
    """How many more bytes of a loader's arrays may be read whole whenever a change is looked for."""

    def __init__(self) -> None:
        self._bytes = _MOST_CHECKED_BYTES_IN_ALL

    def covers(self, value: Any) -> bool:
        """Whether this array may be read whole. If so, its bytes are taken off the allowance."""
        if not is_array(value) or isinstance(value, np.memmap):
            return False
        if value.nbytes > min(self._bytes, _MOST_CHECKED_BYTES if value.ndim <= 1 else _MOST_CHECKED_TABLE_BYTES):
            return False
        self._bytes -= value.nbytes
        return True


def is_array(value: Any) -> bool:
    if type(value) is Tensor:
        is_special = value.is_meta or value.is_quantized or value.is_nested or value.requires_grad
        return value.layout is torch.strided and not is_special
    return type(value) in (np.ndarray, np.memmap)


def is_frame(value: Any) -> bool:
    kind = type(value)
    return kind.__name__ in ("DataFrame", "Series") and kind.__module__.partition(".")[0] == "pandas"


def has_numpy_type(value: Any) -> bool:
    return not (isinstance(value, Tensor) and value.is_floating_point()) or value.dtype in _NUMPY_FLOATS


def as_array(value: Any) -> np.ndarray:
    """Return the array or tensor as an array. A type that NumPy lacks becomes integers with the same bits."""
    if isinstance(value, Tensor):
        if not has_numpy_type(value):
            value = value.view(torch.int16 if value.element_size() == 2 else torch.uint8)
        value = value.numpy(force=True)
    array: np.ndarray = value
    return array


def stamp_of(value: Any, *, is_read_whole: bool) -> object:
    """Return something that changes when the array, the tensor or the frame does, and is quick to work out."""
    if is_frame(value):
        return value.shape, row_hashes(value.iloc[_probed_places(len(value))[:128]]).tobytes()
    if isinstance(value, Tensor) and not (value.is_cpu and (value.ndim <= 1 or value.is_inference())):
        # Reading a tensor on a device would wait for that.
        return id(value), value.data_ptr(), None if value.is_inference() else value._version  # noqa: SLF001
    array = as_array(value)
    if isinstance(array, np.memmap) and not array.flags.writeable:
        return id(value), array.shape
    if array.size > PROBES and not (is_read_whole and array.nbytes <= _MOST_CHECKED_BYTES):
        array = array.flat[_probed_places(array.size)]
    return value.shape, zlib.crc32(array.tobytes())


@lru_cache(maxsize=64)
def _probed_places(count: int) -> np.ndarray:
    """Return which of `count` elements to compare.

    They are the same each time, and not at even steps, which could all fall on an image's border.
    """
    return np.random.default_rng(0).integers(max(count, 1), size=min(count, PROBES))


def sum_of_bits(array: np.ndarray) -> tuple[int, int] | None:
    """Return something that a rearrangement of a flat array of numbers leaves as it is."""
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        return None
    return len(array), int(array.view(f"u{array.itemsize}").sum(dtype=np.uint64))


def is_self_describing(item: Any) -> bool:
    """Whether its `repr` is the same in every process."""
    if type(item) in (tuple, list, dict):
        return len(item) <= 16 and all(map(is_self_describing, item.values() if type(item) is dict else item))
    return item is None or isinstance(item, str | bytes | int | float | PurePath | np.number)


def row_hashes(value: Any) -> np.ndarray:
    """Return 64 bits for each row. Raises `TypeError` if the rows hold objects that differ from process to process."""
    if is_frame(value):
        hashes: np.ndarray = importlib.import_module("pandas.util").hash_pandas_object(value, index=False).to_numpy()
        return hashes.astype("<u8")
    array = as_array(value)
    if array.dtype.hasobject:
        if not all(map(is_self_describing, array[:64].tolist())):
            raise TypeError("The rows hold objects.")
        rows = (repr(row).encode(errors="replace") for row in array.tolist())
    elif 0 < array[:1].nbytes <= _LONGEST_NARROW_ROW:
        return _hashes_of_narrow_rows(array)
    else:
        rows = (row.tobytes() for row in array)
    return np.frombuffer(b"".join(hashlib.blake2b(row, digest_size=8).digest() for row in rows), "<u8")


def _hashes_of_narrow_rows(array: np.ndarray) -> np.ndarray:
    """Return 64 bits for each row. There may be many millions, so this goes through the columns and not the rows."""
    raw = np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8)
    words = raw.view("<u4") if raw.shape[1] % 4 == 0 else raw
    hashes = np.zeros(len(array), "<u8")
    for column in words.T:
        hashes += column
        hashes *= _ODD_MULTIPLIER
        hashes ^= hashes >> np.uint64(29)
    return hashes


def with_rows_in_order(value: Any, wanted: np.ndarray) -> Any:
    """Return the value with its rows in the order of those hashes, or `None` if it has other rows."""
    present = row_hashes(value)
    if not np.array_equal(np.sort(wanted), np.sort(present)):
        return None
    places = np.empty(len(wanted), np.int64)
    places[np.argsort(wanted)] = np.argsort(present)
    if is_frame(value):
        return value.iloc[places]
    return value[torch.from_numpy(places)] if isinstance(value, Tensor) else value[places]


def to_numbers(array: np.ndarray) -> Numbers:
    """Return the array as plain values. Integers that are not negative are stored in the smallest type that fits."""
    stored = array
    if array.dtype.kind in "iu" and array.size and array.min() >= 0:
        stored = array.astype(np.min_scalar_type(array.max()))
    return stored.tobytes(), stored.dtype.str, array.dtype.str, array.shape


def from_numbers(numbers: Numbers) -> np.ndarray:
    raw, stored, dtype, shape = numbers
    return np.frombuffer(raw, stored).astype(dtype).reshape(shape)
