"""Tells whether two dataset objects hold the same samples, whatever transforms they then apply."""

from collections.abc import Hashable
from itertools import islice
from pathlib import PosixPath, WindowsPath
from typing import Any
from zlib import crc32

import numpy as np
import torch

from conformance.watching.gauges.batches import some_columns
from conformance.watching.runtime.static import attributes_of, is_one_of
from conformance.watching.runtime.tensors import readable
from conformance.watching.runtime.values import bytes_on_host, unseen

_MOST_ATTRIBUTES = 64
_FEWEST_ROWS = 16
_ROWS = 16
"""How many of each table's are compared."""
_MOST_FIELDS = 8


def contents_of(dataset: object, size: int) -> Hashable:
    """Return what is equal for datasets of one class with the same rows, or `None` if that cannot be told.

    Labels prove nothing, so it takes an array of samples, or texts such as the names of files. Those may be read from
    different folders, so then the datasets' own texts have to be equal too.
    """
    if size < _FEWEST_ROWS:
        return None
    tables = []
    texts = []
    has_arrays = False
    has_texts = False
    for name, value in islice(attributes_of(dataset).items(), _MOST_ATTRIBUTES):
        if _is_text(value):
            texts.append((name, str(value)))
        elif is_one_of(type(value), list, tuple) and len(value) == size:
            rows = [_plain(row) for row in value[:: size // _ROWS]]
            has_texts |= len({field for row in rows for field in row if type(field) is str}) >= len(rows)
            tables.append((name, hash(tuple(rows))))
        elif (checksums := _checksums_of(value, size)) is not None:
            has_arrays |= value.ndim > 1 and len(set(checksums)) == len(checksums)
            tables.append((name, hash(checksums)))
    if not (has_arrays or has_texts):
        return None
    return id(type(dataset)), size, tuple(tables), () if has_arrays else tuple(texts)


def _is_text(value: object) -> bool:
    return is_one_of(type(value), str, PosixPath, WindowsPath)


def _plain(row: Any) -> tuple[Hashable, ...]:
    """Return a row's texts and numbers. Any other object is equal only to itself."""
    fields = row[:_MOST_FIELDS] if is_one_of(type(row), list, tuple) else [row]
    return tuple(map(_plain_field, fields))


def _plain_field(field: Any) -> Hashable:
    if _is_text(field):
        return str(field)
    return field if is_one_of(type(field), int, float) else id(field)


def _checksums_of(table: Any, size: int) -> tuple[int, ...] | None:
    """Return those of some rows, if this is an array in the host's memory with one row for each sample."""
    if type(table) is np.ndarray and table.shape[:1] == (size,) and table.dtype.kind in "biufU":
        rows = table[:: size // _ROWS]
        return tuple(crc32(rows[at : at + 1].tobytes()) for at in range(len(rows)))
    values = readable(table) if type(table) is torch.Tensor else None
    if values is None:
        return None
    with unseen():
        if not values.is_cpu or values.shape[:1] != (size,) or not values.numel() or values.is_complex():
            return None
        return tuple(crc32(bytes_on_host(row)) for row in some_columns(values[:: size // _ROWS]))
