"""Follows a list, an array or a dict that a loader shuffles or fills anew, and puts a saved order back into it.

Samples never go into a checkpoint. Indices and weights are saved as they are, and anything else as a rearrangement of
what the resumed program has anyway. Looking for a change is cheap, and a value is encoded only once it has changed.
"""

import hashlib
import zlib
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress
from functools import cached_property
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reference_trainer._resume.plain_numbers import NotNumbersError, pack, unpack

Encoded = dict[str, Any]
"""Has one of the keys `packed`, `places`, `numbers` and `row_hashes`."""

_MOST_BYTES = 2**30
_MOST_NESTED_BYTES = 2**18
"""A nested container has to be packed to see whether it has changed. Only a sampler's is followed at any size."""
_MOST_CHECKED_BYTES = 2**26
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)
_PROBES = 1024
"""Of a larger array, this many elements are compared. A shuffle moves nearly all of them."""


class UnsavableError(Exception):
    """The value is neither numbers nor a rearrangement, or a saved order does not fit the data."""


class Order(ABC):
    """What is known of one attribute's sequence.

    Args:
        first: Its value when it was first seen, or `None` if it had none.
        only_shuffles: Whether any change but a rearrangement is the loading of other data.
    """

    def __init__(self, first: Any, *, only_shuffles: bool) -> None:
        self._only_shuffles = only_shuffles
        self._encoded: Encoded | None = None
        self._is_unsavable = False
        self._seen: Any = None
        if first is not None:
            self._seen = self._note(first)
            if _is_shuffled_range(first):  # The next start of the program may well draw another.
                self._encoded = self.encode(first)

    def capture(self, value: Any) -> Encoded | None:
        """Return the value's order, or `None` if it is as it was first seen."""
        if self._seen is None or not self._is_as_seen(value):
            self._seen = self._note(value)
            try:
                self._encoded = self.encode(value)
                self._is_unsavable = False
            except UnsavableError:
                self._is_unsavable = True
        if self._is_unsavable:
            raise UnsavableError
        return self._encoded

    def settle(self, value: Any, encoded: Encoded | None) -> None:
        """Note that the value has just been given this order."""
        self._seen = self._note(value)
        self._encoded = encoded
        self._is_unsavable = False

    def as_first(self, value: Any) -> Encoded:
        """Return the order of a value that has not changed yet, for the way back to it."""
        only_shuffles = self._only_shuffles
        self._only_shuffles = False
        try:
            return self.encode(value)
        finally:
            self._only_shuffles = only_shuffles

    @abstractmethod
    def encode(self, value: Any) -> Encoded: ...

    @abstractmethod
    def _note(self, value: Any) -> Any:
        """Return what `_is_as_seen` needs in order to recognise the value."""

    def _is_as_seen(self, value: Any) -> bool:
        return bool(self._note(value) == self._seen)


class ListOrder(Order):
    """For a flat list or deque."""

    def __init__(self, first: Any, *, only_shuffles: bool) -> None:
        self._first = list(first or ())
        super().__init__(first, only_shuffles=only_shuffles)

    def encode(self, value: Any) -> Encoded:
        items = value if type(value) is list else list(value)
        if not self._only_shuffles or _is_shuffled_range(items):
            with suppress(NotNumbersError):
                if not items or _starts_with_number(items):
                    return {"packed": pack(value, _MOST_BYTES)}
        if self._only_shuffles and len(items) != len(self._first):
            raise UnsavableError
        try:
            places = np.fromiter(map(self._places.__getitem__, map(id, items)), np.int64, len(items))
        except KeyError:
            raise UnsavableError from None
        return {"places": _as_numbers(places), "of": self._checksum}

    def items_at(self, encoded: Encoded) -> list[Any]:
        if encoded.get("of") != self._checksum:
            raise UnsavableError
        return [self._pool[place] for place in _from_numbers(encoded["places"]).tolist()]

    def from_places(self, places: list[int]) -> Encoded:
        """Return what release 0.1.0 saved as places in the list as it was first seen."""
        if len(places) != len(self._first):
            raise UnsavableError
        return self.encode([self._first[place] for place in places])

    @cached_property
    def _pool(self) -> list[Any]:
        """The first items, sorted if they have a text that identifies them: a folder may list them in any order."""
        if all(map(_is_self_describing, self._first[:: len(self._first) // _PROBES + 1])):
            return sorted(self._first, key=repr)
        return self._first

    @cached_property
    def _places(self) -> dict[int, int]:
        return {id(item): place for place, item in enumerate(self._pool)}

    @cached_property
    def _checksum(self) -> int:
        probes = [item for item in self._pool[:: len(self._pool) // _PROBES + 1] if type(item) in (int, float)]
        return zlib.crc32(repr((len(self._pool), probes)).encode())

    def _note(self, value: Any) -> Any:
        return self._first if _are_equal(value, self._first) else list(value)

    def _is_as_seen(self, value: Any) -> bool:
        return _are_equal(value, self._seen)


class NestedOrder(Order):
    """For containers of containers of numbers, such as each class's indices, or a list of batches."""

    def __init__(self, first: Any, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        super().__init__(first, only_shuffles=False)

    def encode(self, value: Any) -> Encoded:
        if not (packed := self._note(value)):
            raise UnsavableError
        return {"packed": packed}

    def _note(self, value: Any) -> bytes:
        try:
            if value and not _starts_with_number(value):
                return b""
            return pack(dict(value) if isinstance(value, dict) else value, self._most_bytes)
        except NotNumbersError:
            return b""


class ArrayOrder(Order):
    """For a NumPy array or a tensor, whose first axis counts the samples."""

    def __init__(self, first: Any, *, only_shuffles: bool) -> None:
        is_checked = only_shuffles and first is not None and first.ndim == 1 and first.nbytes <= _MOST_CHECKED_BYTES
        self._first_sum = _sum_of_bits(_as_array(first)) if is_checked else None
        self._first_shape = None if first is None else first.shape
        super().__init__(first, only_shuffles=only_shuffles)

    def encode(self, value: Any) -> Encoded:
        array = _as_array(value)
        if array.ndim <= 1 and array.dtype.kind in "biuf" and not _is_bit_pattern(value):
            if array.nbytes > _MOST_BYTES or (self._only_shuffles and not self._is_rearranged(array)):
                raise UnsavableError
            return {"numbers": _as_numbers(array), "is_tensor": isinstance(value, Tensor)}
        if value.shape != self._first_shape or not array.ndim:
            raise UnsavableError
        return {"row_hashes": _row_hashes(array).tobytes()}

    def _is_rearranged(self, array: np.ndarray) -> bool:
        return _is_shuffled_range(array) or (self._first_sum is not None and _sum_of_bits(array) == self._first_sum)

    def _note(self, value: Any) -> Any:
        if isinstance(value, Tensor) and not (value.is_cpu and (value.ndim <= 1 or value.is_inference())):
            # Reading a tensor on a device would wait for that.
            return id(value), value.data_ptr(), None if value.is_inference() else value._version  # noqa: SLF001
        array = _as_array(value)
        if isinstance(array, np.memmap) and not array.flags.writeable:
            return id(value), array.shape
        if array.ndim > 1 or array.nbytes > _MOST_CHECKED_BYTES:
            # The elements are drawn alike each time, and not at even steps, which could all fall on an image's border.
            array = array.flat[np.random.default_rng(0).integers(max(array.size, 1), size=min(array.size, _PROBES))]
        return value.shape, zlib.crc32(array.tobytes())


def follow(first: Any, present: Any, *, only_shuffles: bool, is_samplers: bool) -> Order | None:
    """Return the `Order` that suits the `present` value, or `None` if it is no sequence."""
    if _is_array(present):
        return ArrayOrder(first if _is_array(first) else None, only_shuffles=only_shuffles)
    if _is_small_value(present) and not only_shuffles:
        return NestedOrder(first if _is_small_value(first) else None, _MOST_NESTED_BYTES)
    if not isinstance(present, list | deque | dict):
        return None
    first = first if isinstance(first, list | deque | dict) else None
    is_nested = isinstance(present, dict) or (bool(present) and isinstance(present[0], list | dict | np.ndarray))
    if is_nested and not only_shuffles:
        most_bytes = _MOST_BYTES if is_samplers else _MOST_NESTED_BYTES
        with suppress(NotNumbersError):
            if not present or _starts_with_number(present):
                pack(dict(present) if isinstance(present, dict) else present, most_bytes)
                return NestedOrder(first, most_bytes)
    return None if isinstance(present, dict) else ListOrder(first, only_shuffles=only_shuffles)


def decode(order: Order | None, encoded: Encoded, value: Any) -> Any:
    """Return a new sequence in that order. Numbers need no `order`, as for an attribute that is not set yet."""
    if "packed" in encoded:
        return unpack(encoded["packed"])
    if "numbers" in encoded:
        array = _from_numbers(encoded["numbers"])
        if not encoded["is_tensor"]:
            return array
        return torch.from_numpy(array).to(value.device if isinstance(value, Tensor) else "cpu")
    if "places" in encoded and isinstance(order, ListOrder):
        return order.items_at(encoded)
    if "row_hashes" in encoded and _is_array(value) and value.ndim:
        return _rearranged(value, np.frombuffer(encoded["row_hashes"], "<u8"))
    raise UnsavableError


def _rearranged(value: Any, wanted: np.ndarray) -> Any:
    """Return the array's rows in the order of those hashes."""
    present = _row_hashes(_as_array(value))
    if not np.array_equal(np.sort(wanted), np.sort(present)):
        raise UnsavableError
    places = np.empty(len(wanted), np.int64)
    places[np.argsort(wanted)] = np.argsort(present)
    return value[torch.from_numpy(places)] if isinstance(value, Tensor) else value[places]


def fits(order: Order, value: Any) -> bool:
    """Whether the order can go on following an attribute that now has this value."""
    if isinstance(order, ArrayOrder):
        return _is_array(value)
    return isinstance(value, list | deque) or (
        isinstance(order, NestedOrder) and (isinstance(value, dict) or _is_small_value(value))
    )


def put_into(target: Any, content: Any) -> bool:
    """Give `target` that content in place, for whoever else holds it. Returns whether that could be done."""
    if isinstance(target, list) and isinstance(content, list):
        target[:] = content
    elif isinstance(target, deque) and isinstance(content, list | deque):
        target.clear()
        target.extend(content)
    elif isinstance(target, dict) and isinstance(content, dict):
        target.clear()
        target.update(content)
    elif _is_array(target) and type(target) is type(content) and target.shape == content.shape:
        if target.dtype != content.dtype or (isinstance(target, np.ndarray) and not target.flags.writeable):
            return False
        target[...] = content
    else:
        return False
    return True


def _is_array(value: Any) -> bool:
    if type(value) is Tensor:
        return value.layout is torch.strided and not (
            value.is_meta or value.is_quantized or value.is_nested or value.requires_grad
        )
    return type(value) in (np.ndarray, np.memmap)


def _is_small_value(value: Any) -> bool:
    """Whether it is a setting that is no Python scalar, such as an image's size."""
    if type(value) is tuple:
        return len(value) <= 16 and all(type(member) in (int, float) for member in value)
    return isinstance(value, range | np.integer | np.floating)


def _is_bit_pattern(value: Any) -> bool:
    """Whether it is a tensor of a type that NumPy lacks."""
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype not in _NUMPY_FLOATS


def _as_array(value: Any) -> np.ndarray:
    if not isinstance(value, Tensor):
        return value  # type: ignore[no-any-return]
    if _is_bit_pattern(value):
        value = value.view(torch.int16 if value.element_size() == 2 else torch.uint8)
    return value.numpy(force=True)  # type: ignore[no-any-return]


def _are_equal(value: Any, items: list[Any]) -> bool:
    """Python compares by identity first, so this takes a few nanoseconds for each item that has not moved."""
    try:
        return bool((value if type(value) is list else list(value)) == items)
    except Exception:  # Items that have moved are compared by value, which arrays refuse.
        return False


def _starts_with_number(value: Any) -> bool:
    for _ in range(4):
        if isinstance(value, dict | list | tuple | deque):
            if not value:
                return True
            value = next(iter(value.values() if isinstance(value, dict) else value))
    if isinstance(value, np.ndarray | Tensor):
        return value.ndim <= 1
    return isinstance(value, int | float | range | np.integer | np.floating)


def _is_self_describing(item: Any) -> bool:
    if type(item) in (tuple, list, dict):
        return len(item) <= 16 and all(map(_is_self_describing, item.values() if type(item) is dict else item))
    return item is None or isinstance(item, str | bytes | int | float | PurePath | np.number)


def _is_shuffled_range(value: Any) -> bool:
    """Whether it has each number below its length once, and not in order."""
    if _is_array(value):
        is_on_device = isinstance(value, Tensor) and not value.is_cpu
        if is_on_device or value.ndim != 1 or _is_bit_pattern(value) or _as_array(value).dtype.kind not in "iu":
            return False
        head = value[:64].tolist()
    elif isinstance(value, list):
        head = value[:64]
    else:
        return False
    if not head or not all(isinstance(item, int | np.integer) and 0 <= item < len(value) for item in head):
        return False
    if len(set(head)) < len(head) or head == sorted(head):
        return False
    array = _as_array(value) if _is_array(value) else np.asarray(value)
    return np.array_equal(np.sort(array), np.arange(len(value)))


def _sum_of_bits(array: np.ndarray) -> tuple[int, int] | None:
    """Return something that a rearrangement leaves as it is."""
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        return None
    return len(array), int(array.view(f"u{array.itemsize}").sum(dtype=np.uint64))


def _row_hashes(array: np.ndarray) -> np.ndarray:
    if array.dtype.hasobject:
        if not all(map(_is_self_describing, array[:64].tolist())):
            raise UnsavableError
        rows = (repr(row).encode(errors="replace") for row in array.tolist())
    else:
        rows = (row.tobytes() for row in array)
    return np.frombuffer(b"".join(hashlib.blake2b(row, digest_size=8).digest() for row in rows), "<u8")


def _as_numbers(array: np.ndarray) -> tuple[bytes, str, str, tuple[int, ...]]:
    """Return the bytes, the type that they are stored in, the array's own type, and its shape."""
    stored = array
    if array.dtype.kind in "iu" and array.size and array.min() >= 0:
        stored = array.astype(np.min_scalar_type(array.max()))
    return stored.tobytes(), stored.dtype.str, array.dtype.str, array.shape


def _from_numbers(numbers: tuple[bytes, str, str, tuple[int, ...]]) -> np.ndarray:
    raw, stored, dtype, shape = numbers
    return np.frombuffer(raw, stored).astype(dtype).reshape(shape)
