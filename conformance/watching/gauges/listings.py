"""Reads the `DataFrame` in which a dataset lists its samples, such as by the names of their files."""

from collections.abc import Hashable
from itertools import islice
from pathlib import PosixPath, WindowsPath
from typing import Any

from conformance.watching.measures.samples import Listing
from conformance.watching.runtime.reading import length_of
from conformance.watching.runtime.static import attributes_of, class_name, is_one_of, module_of

_MOST_ATTRIBUTES = 64
_FEWEST_ROWS = 16
_MOST_ROWS = 2**16
_MOST_CELLS = 2**19
_TEXTS = (str, PosixPath, WindowsPath)


def listing_of(dataset: object, size: int) -> Listing | None:
    """Return `None` unless the dataset has one frame with a row for each sample, which names and labels it.

    Files in two folders may have the same names. So the labels have to agree too, and the dataset's texts and flags.
    """
    if not _FEWEST_ROWS <= size <= _MOST_ROWS:
        return None
    held = list(islice(attributes_of(dataset).items(), _MOST_ATTRIBUTES))
    frames = [value for _, value in held if _is_a_plain_frame(value) and length_of(value) == size]
    if len(frames) != 1 or frames[0].size > _MOST_CELLS or not all(map(_is_a_librarys, frames[0].dtypes)):
        return None
    columns = [list(map(_plain, column)) for column in frames[0].to_numpy(dtype=object).T]
    has_names = any(type(column[0]) is str and len(set(column)) > size / 2 for column in columns)
    has_labels = any(1 < len(set(column)) <= size / 2 for column in columns)
    if not (has_names and has_labels):
        return None
    settings = tuple((name, str(value)) for name, value in held if is_one_of(type(value), bool, *_TEXTS))
    return Listing((id(type(dataset)), settings), frozenset(map(hash, zip(*columns, strict=True))))


def _is_a_librarys(value: object) -> bool:
    return module_of(type(value)).partition(".")[0] in ("numpy", "pandas")


def _is_a_plain_frame(value: object) -> bool:
    """Return whether it is pandas' own, and has no `attrs`, which pandas may copy."""
    return class_name(value) == "DataFrame" and _is_a_librarys(value) and not attributes_of(value).get("_attrs")


def _plain(cell: Any) -> Hashable:
    """Return a text or a number. Any other object is equal only to itself."""
    if is_one_of(type(cell), *_TEXTS):
        return str(cell)
    if is_one_of(type(cell), int, float, bool):
        return repr(cell).encode()  # NaN is not equal to itself, and -1 has the hash of -2.
    return id(cell)
