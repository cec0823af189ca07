"""Packs nested containers of numbers into bytes, which a checkpoint saves and loads far faster."""

import io
import pickle
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

_BUILT_IN = frozenset((type(None), bool, int, float, str, list, tuple, dict, set))


class NotNumbersError(Exception):
    """The value holds something else, or is too large."""


def pack(value: Any, most_bytes: int) -> bytes:
    try:
        return _pack_with(_BuiltInsOnly, value, most_bytes)
    except TypeError:
        return _pack_with(_WithArrays, value, most_bytes)


def unpack(packed: bytes) -> Any:
    """The bytes come from a file, and can name no class or function."""
    return _Unpacker(io.BytesIO(packed)).load()


def _pack_with(packer: type[pickle.Pickler], value: Any, most_bytes: int) -> bytes:
    buffer = _LimitedBuffer(most_bytes)
    pickler = packer(buffer, protocol=4)
    pickler.fast = True  # Without a memo, equal values give equal bytes.
    try:
        pickler.dump(value)
    except (RecursionError, ValueError) as error:  # It contains itself.
        raise NotNumbersError from error
    return buffer.getvalue()


class _LimitedBuffer(io.BytesIO):
    def __init__(self, most_bytes: int) -> None:
        super().__init__()
        self._most_bytes = most_bytes

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > self._most_bytes:
            raise NotNumbersError
        return super().write(data)


class _BuiltInsOnly(pickle.Pickler):
    """Calls no Python code for a built-in value."""

    def reducer_override(self, obj: Any) -> Any:
        raise TypeError


class _WithArrays(pickle.Pickler):
    def persistent_id(self, obj: Any) -> Any:
        if type(obj) in _BUILT_IN or type(obj) is bytes:
            return None
        if isinstance(obj, np.integer | np.floating):
            return "number", obj.item()
        if type(obj) is deque:
            return "deque", list(obj), obj.maxlen
        if type(obj) is range:
            return "range", obj.start, obj.stop, obj.step
        if type(obj) is np.ndarray and obj.ndim <= 1 and obj.dtype.kind in "iu":
            return "array", obj.tobytes(), obj.dtype.str, obj.shape
        if type(obj) is Tensor and obj.ndim <= 1 and obj.is_cpu and obj.dtype in (torch.int32, torch.int64):
            return "tensor", obj.numpy().tobytes(), obj.numpy().dtype.str, tuple(obj.shape)
        raise NotNumbersError


class _Unpacker(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"A loader's saved order names {module}.{name}.")

    def persistent_load(self, pid: Any) -> Any:
        kind, *parts = pid
        if kind == "number":
            return parts[0]
        if kind == "deque":
            return deque(*parts)
        if kind == "range":
            return range(*parts)
        raw, dtype, shape = parts
        array = np.frombuffer(raw, dtype).reshape(shape).copy()
        return torch.from_numpy(array) if kind == "tensor" else array
