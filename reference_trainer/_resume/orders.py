"""Follows a list, an array or a dict that a loader shuffles or fills anew, and puts a saved order back into it.

Samples never go into a checkpoint. Indices and weights are saved as they are, and anything else as a rearrangement of
what the resumed program has anyway. Looking for a change is cheap, and a value is encoded only once it has changed.
"""

import zlib
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from reference_trainer._resume import arrays
from reference_trainer._resume.plain_numbers import NotNumbersError, pack, unpack

Encoded = dict[str, Any]
"""An order as a checkpoint holds it. One key says in which form:

| Key | Holds |
|---|---|
| `packed` | A container of numbers, as it is |
| `numbers` | An array or a tensor of numbers, as it is |
| `places` | Where each of a list's items is among those that it had at first |
| `row_hashes` | A hash of each row of an array or a data frame, by which the rows are found again |
| `members` | An order for each sequence of a group |
"""

_MOST_BYTES = 2**30
_MOST_PACKED_BYTES = 2**18
"""For what has to be packed in order to see whether it has changed. A sampler's is followed at any size."""
_MOST_GROUPS = 100_000
_MOST_LISTED_GROUPS = 1024
_WIDEST_INDEX = 4
"""A table of integers with up to this many columns holds indices, such as those of pairs, and no samples."""
_LISTS = (list, deque)
_DICTS = (dict, defaultdict, OrderedDict, Counter)


class UnsavableError(Exception):
    """The value is neither numbers nor a rearrangement, or a saved order does not fit the data."""


class Role(NamedTuple):
    """What is known of a sequence from the object that has it."""

    only_shuffles: bool
    """Whether any change but a rearrangement is the loading of other data."""
    belongs_to_sampler: bool
    """Whether a sampler has it, so that it holds indices and no samples."""
    allowance: arrays.Allowance


class Order(ABC):
    """Follows one attribute's sequence. `first` is its value when it was first seen, if it had one."""

    def __init__(self, first: Any, role: Role) -> None:
        has_length = hasattr(first, "__len__") and getattr(first, "shape", None) != ()
        self.first_length = len(first) if has_length else None
        self._role = role
        self._encoded: Encoded | None = None
        self._is_unsavable = False
        self._seen: Any = None
        if first is not None:
            self._seen = self._stamp(first)
            if _is_shuffled_range(first):  # The next start of the program may well draw another.
                self._encoded = self.encode(first)

    def capture(self, value: Any) -> Encoded | None:
        """Return the value's order, or `None` if it is as it was first seen."""
        if self._seen is None or not self._is_as_seen(value):
            self._seen = self._stamp(value)
            try:
                self._encoded = self.encode(value)
                self._is_unsavable = False
            except UnsavableError:
                self._is_unsavable = True
        if self._is_unsavable:
            raise UnsavableError
        return self._encoded

    def settle(self, value: Any, encoded: Encoded | None) -> None:
        """Note that the value has just been given this order, where `None` is the first."""
        self._seen = self._stamp(value)
        self._encoded = encoded
        self._is_unsavable = False

    def as_first(self, value: Any) -> Encoded:
        """Return the order of a value that has not changed yet, for the way back to it."""
        role = self._role
        self._role = role._replace(only_shuffles=False)
        try:
            return self.encode(value)
        finally:
            self._role = role

    @abstractmethod
    def fits(self, value: Any) -> bool:
        """Whether it can go on following an attribute that now has this value."""

    @abstractmethod
    def encode(self, value: Any) -> Encoded:
        """Return the value's order, or raise `UnsavableError`."""

    @abstractmethod
    def _stamp(self, value: Any) -> Any:
        """Return what `_is_as_seen` needs in order to recognise the value."""

    def _is_as_seen(self, value: Any) -> bool:
        return bool(self._stamp(value) == self._seen)


class ListOrder(Order):
    """The order of a flat list or deque."""

    def __init__(self, first: Any, role: Role) -> None:
        self._first = list(first or ())
        super().__init__(first, role)

    def fits(self, value: Any) -> bool:
        return type(value) in _LISTS

    def encode(self, value: Any) -> Encoded:
        items = value if type(value) is list else list(value)
        if (not self._role.only_shuffles and _starts_with_number(items)) or _is_shuffled_range(items):
            # Rows of numbers may be samples, so they are saved only if they are no rearrangement.
            is_rows = bool(items) and hasattr(items[0], "__len__") and id(items[0]) in self._places
            is_rows = is_rows and not self._role.belongs_to_sampler
            if not is_rows:
                with suppress(NotNumbersError):
                    return {"packed": pack(value, _MOST_BYTES)}
        if self._role.only_shuffles and len(items) != len(self._first):
            raise UnsavableError
        try:
            places = np.fromiter(map(self._places.__getitem__, map(id, items)), np.int64, len(items))
        except KeyError:
            raise UnsavableError from None
        return {"places": arrays.to_numbers(places), "of": self._checksum}

    def items_at(self, encoded: Encoded) -> list[Any]:
        """Return the items in the order of the saved `places`, unless the list had other items then."""
        if encoded.get("of") != self._checksum:
            raise UnsavableError
        return [self._pool[place] for place in arrays.from_numbers(encoded["places"]).tolist()]

    def from_places(self, places: list[int]) -> Encoded:
        """Return the order that release 0.1.0 saved as places in the list as it was first seen."""
        if len(places) != len(self._first):
            raise UnsavableError
        return self.encode([self._first[place] for place in places])

    @cached_property
    def _pool(self) -> list[Any]:
        """The first items, sorted if they have a text that identifies them: a folder may list them in any order."""
        if all(map(arrays.is_self_describing, _probes_of(self._first))):
            return sorted(self._first, key=repr)
        return self._first

    @cached_property
    def _places(self) -> dict[int, int]:
        return {id(item): place for place, item in enumerate(self._pool)}

    @cached_property
    def _checksum(self) -> int:
        numbers = [item for item in _probes_of(self._pool) if type(item) in (int, float)]
        return zlib.crc32(repr((len(self._pool), numbers)).encode())

    def _stamp(self, value: Any) -> Any:
        return self._first if _are_equal(value, self._first) else list(value)

    def _is_as_seen(self, value: Any) -> bool:
        return _are_equal(value, self._seen)


class PackedOrder(Order):
    """The content of another container of numbers, such as a list of batches, or a setting like an image's size."""

    def fits(self, value: Any) -> bool:
        return type(value) in (*_LISTS, *_DICTS, set) or _is_setting(value)

    def encode(self, value: Any) -> Encoded:
        if not (packed := self._stamp(value)):
            raise UnsavableError
        return {"packed": packed}

    def _stamp(self, value: Any) -> bytes:
        return _packed(value, self._role)


class ArrayOrder(Order):
    """The order of a NumPy array, a tensor or a data frame, whose first axis counts the samples."""

    def __init__(self, first: Any, role: Role) -> None:
        self._is_read_whole = first is None or role.allowance.covers(first)
        needs_sum = role.only_shuffles and self._is_read_whole and first is not None and first.ndim == 1
        self._first_sum = arrays.sum_of_bits(arrays.as_array(first)) if needs_sum else None
        self._first_shape = None if first is None else first.shape
        super().__init__(first, role)

    def fits(self, value: Any) -> bool:
        return arrays.is_array(value) or arrays.is_frame(value)

    def encode(self, value: Any) -> Encoded:
        if self._holds_no_samples(value):
            array = arrays.as_array(value)
            if array.nbytes > _MOST_BYTES or (self._role.only_shuffles and not self._is_rearranged(array)):
                raise UnsavableError
            return {"numbers": arrays.to_numbers(array), "is_tensor": isinstance(value, Tensor)}
        if value.shape != self._first_shape or not value.ndim:
            raise UnsavableError
        try:
            encoded: Encoded = {"row_hashes": arrays.row_hashes(value).tobytes()}
        except TypeError:
            raise UnsavableError from None
        if arrays.is_frame(value):
            encoded["is_renumbered"] = type(value.index).__name__ == "RangeIndex"
        return encoded

    def _holds_no_samples(self, value: Any) -> bool:
        if arrays.is_frame(value) or not arrays.has_numpy_type(value):
            return False
        kind = arrays.as_array(value[:0] if value.ndim else value).dtype.kind
        if value.ndim <= 1:
            return kind in "biuf"
        is_index = kind in "iu" and value.ndim == 2 and value.shape[1] <= _WIDEST_INDEX
        return not self._role.only_shuffles and (is_index or (self._role.belongs_to_sampler and kind in "biuf"))

    def _is_rearranged(self, array: np.ndarray) -> bool:
        has_same_bits = self._first_sum is not None and arrays.sum_of_bits(array) == self._first_sum
        return has_same_bits or _is_shuffled_range(array)

    def _stamp(self, value: Any) -> Any:
        return arrays.stamp_of(value, is_read_whole=self._is_read_whole)


class GroupOrder(Order):
    """The orders of several sequences in one container, such as each class's files or a `TensorDataset`'s tensors."""

    def __init__(self, first: Any, role: Role) -> None:
        self.members = {key: _follow_flat(member, member, role) for key, member in _items(first)}
        self._lists: dict[Any, list[Any]] | None = None
        """The members as they were last seen, if all are lists. One comparison then covers however many there are."""
        super().__init__(first, role)

    def fits(self, value: Any) -> bool:
        if self._has_same_lists(value):
            return True
        if type(value) not in (*_DICTS, list, tuple) or len(value) != len(self.members):
            return False
        return all(key in self.members and self.members[key].fits(member) for key, member in _items(value))

    def encode(self, value: Any) -> Encoded:
        members = [(key, self.members[key], member) for key, member in _items(value)]
        return {"members": {key: order.capture(member) or order.as_first(member) for key, order, member in members}}

    def settle(self, value: Any, encoded: Encoded | None) -> None:
        for key, member in _items(value):
            self.members[key].settle(member, None if encoded is None else encoded.get("members", {}).get(key))
        super().settle(value, encoded)

    def _stamp(self, value: Any) -> Any:
        """Return each member's order.

        A member that has not changed gives the very order that it gave before, which compares at once.
        """
        self._lists = None
        try:
            captured = [self.members[key].capture(member) for key, member in _items(value)]
        except UnsavableError:
            return []
        if isinstance(value, dict) and all(type(member) is list for member in value.values()):
            self._lists = {key: order._seen for key, order in self.members.items()}  # noqa: SLF001
        return captured

    def _is_as_seen(self, value: Any) -> bool:
        return self._has_same_lists(value) or super()._is_as_seen(value)

    def _has_same_lists(self, value: Any) -> bool:
        return self._lists is not None and isinstance(value, dict) and _are_equal([dict(value)], [self._lists])


def follow(first: Any, present: Any, role: Role) -> Order | None:
    """Return the `Order` that suits the `present` value, or `None` if it is no sequence."""
    if first is present and _is_group(present, role):
        return GroupOrder(first, role)
    is_nested = type(present) in _LISTS and bool(present) and type(present[0]) in (*_LISTS, dict, np.ndarray)
    is_other = type(present) in (*_DICTS, set) or _is_setting(present)
    if (is_nested or is_other) and not role.only_shuffles and _packed(present, role):
        return PackedOrder(first, role)
    if _is_flat(present):
        return _follow_flat(first, present, role)
    return None


def _follow_flat(first: Any, present: Any, role: Role) -> Order:
    if type(present) in _LISTS:
        return ListOrder(first, role)
    return ArrayOrder(first, role)


def decode(order: Order | None, encoded: Encoded, value: Any) -> Any:
    """Return a new sequence in that order. Numbers need no `order`, as for an attribute that is not set yet."""
    if "packed" in encoded:
        return unpack(encoded["packed"])
    if "numbers" in encoded:
        array = arrays.from_numbers(encoded["numbers"])
        if not encoded["is_tensor"]:
            return array
        return torch.from_numpy(array).to(value.device if isinstance(value, Tensor) else "cpu")
    if "places" in encoded and isinstance(order, ListOrder):
        items = order.items_at(encoded)
        if type(value) is deque:
            return deque(items, value.maxlen)
        return items
    if "row_hashes" in encoded and isinstance(order, ArrayOrder) and order.fits(value) and value.ndim:
        rows = arrays.with_rows_in_order(value, np.frombuffer(encoded["row_hashes"], "<u8"))
        if rows is not None:
            return rows.reset_index(drop=True) if encoded.get("is_renumbered") else rows
    if "members" in encoded and isinstance(order, GroupOrder) and encoded["members"].keys() == order.members.keys():
        members = {key: decode(order.members[key], inner, value[key]) for key, inner in encoded["members"].items()}
        return members if isinstance(value, dict) else type(value)(members.values())
    raise UnsavableError


def put_into(target: Any, content: Any) -> bool:
    """Give `target` that content in place, for whoever else holds it. Returns whether that could be done."""
    if isinstance(target, list) and isinstance(content, list):
        target[:] = content
    elif isinstance(target, deque) and isinstance(content, deque):
        target.clear()
        target.extend(content)
    elif isinstance(target, dict) and isinstance(content, dict):
        target.clear()
        for key, member in content.items():
            target[key] = member
    elif arrays.is_array(target) and type(target) is type(content) and target.shape == content.shape:
        if target.dtype != content.dtype or (isinstance(target, np.ndarray) and not target.flags.writeable):
            return False
        target[...] = content
    else:
        return False
    return True


def _items(container: Any) -> Any:
    return container.items() if isinstance(container, dict) else enumerate(container)


def _probes_of(items: list[Any]) -> list[Any]:
    """Return at most `PROBES` of the items, at even steps."""
    return items[:: len(items) // arrays.PROBES + 1]


def _is_flat(value: Any) -> bool:
    return type(value) in _LISTS or arrays.is_array(value) or arrays.is_frame(value)


def _is_group(value: Any, role: Role) -> bool:
    """Whether it is a container of flat sequences, each of which is to be followed by itself.

    A list counts only if it is a few long lists of numbers. Any other may itself be what is shuffled.
    """
    if type(value) not in (*_DICTS, list, tuple) or not 0 < len(value) <= _MOST_GROUPS:
        return False
    if not all(type(key) in (int, str) and _is_flat(member) for key, member in _items(value)):
        return False
    if type(value) is list:
        is_long = sum(map(len, value)) > 64 * len(value)
        return is_long and len(value) <= _MOST_LISTED_GROUPS and type(value[0]) is list and _starts_with_number(value)
    return True


def _is_setting(value: Any) -> bool:
    """Whether it is a small value that is no Python scalar."""
    if type(value) is tuple:
        return len(value) <= 16 and all(type(member) in (int, float) for member in value)
    return issubclass(type(value), range | np.integer | np.floating)


def _packed(value: Any, role: Role) -> bytes:
    """Return the value as bytes, which are empty if it is not numbers, or too many."""
    if not _starts_with_number(value):
        return b""
    try:
        most_bytes = _MOST_BYTES if role.belongs_to_sampler else _MOST_PACKED_BYTES
        return pack(dict(value) if isinstance(value, dict) else value, most_bytes)
    except NotNumbersError:
        return b""


def _are_equal(value: Any, items: list[Any]) -> bool:
    """Whether the sequence has just these items, in this order.

    Python compares by identity first, so this takes a few nanoseconds for each item that has not moved.
    """
    try:
        return bool((value if type(value) is list else list(value)) == items)
    except Exception:  # Items that have moved are compared by value, which arrays refuse.
        return False


def _starts_with_number(value: Any) -> bool:
    """Whether it is empty, or its first entry is a number, however deep that lies."""
    for _ in range(4):
        if type(value) in (*_LISTS, *_DICTS, tuple, set):
            if not value:
                return True
            value = next(iter(value.values() if isinstance(value, dict) else value))
    if arrays.is_array(value):
        return bool(value.ndim <= 1)
    return issubclass(type(value), int | float | range | np.integer | np.floating)


def _is_shuffled_range(value: Any) -> bool:
    """Whether it has each number below its length once, and not in order."""
    if type(value) is list:
        head = value[:64]
    elif arrays.is_array(value) and value.ndim == 1 and getattr(value, "is_cpu", True):
        head = value[:64].tolist()
    else:
        return False
    if not head or not all(issubclass(type(item), int | np.integer) and 0 <= item < len(value) for item in head):
        return False
    if len(set(head)) < len(head) or head == sorted(head):
        return False
    try:
        array = np.asarray(value, np.int64) if type(value) is list else arrays.as_array(value)
    except (OverflowError, TypeError, ValueError):
        return False
    return np.array_equal(np.sort(array), np.arange(len(value)))
