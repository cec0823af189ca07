"""Adds rows to a CSV file in whatever state a crash, an editor or a spreadsheet has left it."""

import csv
import os
import re
import warnings
import zlib
from bisect import bisect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, count, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spec.files import FileError, decode, replacing

_KEY_COLUMN = "step"
_MOST_TITLE_ROWS = 20
_CUT_CHARACTER = re.compile(rb"(?:[\xc2-\xf4]|[\xe0-\xf4][\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{2})\Z")
_PLAIN_CONTENT = bytes(set(range(256)).difference(b',"\r\n'))
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(?:[eE][-+]?\d+)?")


class TableEnd(NamedTuple):
    rows: int
    last_row: Mapping[str, Any]


class RowPlace(NamedTuple):
    number: int
    """From 1. Row 0 is the header."""
    checksum: int


class _Table(NamedTuple):
    """A file's text, taken apart."""

    delimiter: str
    titles: list[list[str]]
    """The rows above the header."""
    header: list[str]
    rows: Iterator[list[str]]
    """Those below it, which are parsed as they are taken."""


class CSVFile:
    """Appends to a file that is as this class writes it. Any other is first rewritten, whole or not at all."""

    _end: TableEnd | None = None

    def __init__(self, path: Path) -> None:
        self.path = path
        self._columns: list[str] = []
        self._left_as: tuple[int, ...] | None = None

    def append(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Add the rows, and a column for each new name. If the write fails, none of them is left in the file."""
        names = {name for row in rows for name in row}
        is_as_left = self._left_as is not None and self._left_as == self._stamp()
        end = self._end if is_as_left else None
        if not (is_as_left and (names.issubset(self._columns) or self._widen(names))):
            self._prepare(names)
        self._left_as = None
        size = self.path.stat().st_size
        try:
            with self.path.open("a", newline="", encoding="utf-8", errors="backslashreplace") as file:
                csv.DictWriter(file, self._columns).writerows(rows)
        except OSError:
            with suppress(OSError):  # A full disk has taken a part of them, and the caller may try all of them again.
                os.truncate(self.path, size)
            raise
        self._left_as = self._stamp()
        self._end = None if end is None else TableEnd(end.rows + len(rows), rows[-1])

    def end(self) -> TableEnd:
        """Return how many rows the table has, and the last of them. Only the first call has to read the file."""
        if self._end is None or self._left_as is None or self._left_as != self._stamp():
            with _cells_of_any_length():
                table = _table(self._read()[1])
                numbered = deque(enumerate(table.rows, start=1), maxlen=1)
            length, last = numbered[0] if numbered else (0, [])
            self._end = TableEnd(length, dict(zip(table.header, last, strict=False)))
        return self._end

    def cut_out(self, start: RowPlace, end: RowPlace | None, new_file: Callable[[], Path], *, searches: bool) -> bool:
        """Move the rows after `start`, up to `end`, to a new file. Returns whether the table has a row such as `start`.

        If it `searches`, those two rows may also stand further up, since rows before them have been taken out.
        """
        with _cells_of_any_length():
            _, titles, header, reader = _table(self._read()[1])
            rows = list(reader)

        def find(place: RowPlace) -> int | None:
            if not place.number:
                return 0
            numbers = range(min(place.number, len(rows)), 0 if searches else place.number - 1, -1)
            checksums = (
                (number, checksum_of_row(dict(zip(header, rows[number - 1], strict=False)))) for number in numbers
            )
            return next((number for number, checksum in checksums if checksum == place.checksum), None)

        first = find(start)
        last = len(rows) if end is None else find(end)
        if first is not None and last is not None and first < last:
            _write_table(new_file(), [header, *rows[first:last]])
            _write_table(self.path, [*titles, header, *rows[:first], *rows[last:]])
        return first is not None

    def _stamp(self) -> tuple[int, ...] | None:
        """Return what tells whether the file has changed, or `None` if there is none."""
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _widen(self, names: set[str]) -> bool:
        """Add columns without parsing a cell. Returns whether the table is plain enough for that."""
        old = self._columns
        raw = self.path.read_bytes()
        new = sorted(names.difference(old))
        header, _, rows = raw.partition(b"\r\n")
        has_tidy_names = old == sorted(filter(None, map(str.strip, old))) and "" not in new
        separators = raw.translate(None, _PLAIN_CONTENT)
        has_full_unquoted_rows = separators == (b"," * (len(old) - 1) + b"\r\n") * raw.count(b"\r\n")
        if not (has_tidy_names and has_full_unquoted_rows and header == ",".join(old).encode()):
            return False
        columns = sorted(old + new)
        with replacing(self.path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerow(columns)
            file.write(_with_empty_cells(rows, len(old), [bisect(old, name) for name in new]).decode())
        self._columns = columns
        return True

    def _prepare(self, names: set[str]) -> None:
        """Give the file a column for each name, and an end after which a row can start."""
        raw, text = self._read()
        with _cells_of_any_length():
            delimiter, titles, header, rows = _table(text)
            padded = {name for name in header if name not in names and name.strip() in names.difference(header)}
            header = [name.strip() if name in padded else name for name in header]
            is_clean = delimiter == "," and text.endswith("\n") and text.count('"') % 2 == 0
            is_clean = is_clean and not padded and not text.startswith("sep=") and raw.endswith(text.encode())
            if is_clean and names.issubset(header):
                self._columns = header
                return
            columns = sorted([*header, *names.difference(header)], key=lambda name: (not name, name))
            _write_table(self.path, chain(titles, [columns], _rearranged(rows, header, columns)))
        self._columns = columns

    def _read(self) -> tuple[bytes, str]:
        """Return the file's bytes and its text. One that is not text is moved aside, and counts as empty."""
        raw = self.path.read_bytes() if self.path.is_file() else b""
        try:
            # A write that was cut short can leave half a character, or zeros.
            return raw, decode(raw[:-3] + _CUT_CHARACTER.sub(b"", raw[-3:]), self.path).rstrip("\0")
        except FileError:
            names = (self.path.with_stem(f"{self.path.stem}-unreadable-{number}") for number in count(1))
            kept = self.path.rename(next(name for name in names if not name.exists()))
            warnings.warn(f"{self.path} is not text. It is kept as {kept.name}, and a new one begins.", stacklevel=1)
            return b"", ""


def checksum_of_row(row: Mapping[str, Any]) -> int:
    """Return a number that identifies a row, also after new columns or a spreadsheet's rounding."""
    cells = []
    for name, value in row.items():
        text = "" if value is None else str(value).strip()
        with suppress(ValueError):
            text = format(float(text), ".5g")
        if text:
            cells.append((name.strip(), text))
    return zlib.crc32(ascii(sorted(cells)).encode())


def _write_table(path: Path, rows: Iterable[Sequence[str]]) -> None:
    with replacing(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def _with_empty_cells(rows: bytes, width: int, places: list[int]) -> bytes:
    """`rows`, with an empty cell after each of those numbers of cells."""
    data = np.frombuffer(rows, np.uint8)
    cell_ends = np.flatnonzero((data == ord(",")) | (data == ord("\r"))).reshape(-1, width)
    row_starts = np.append(0, cell_ends[:, -1] + len("\r\n"))[:-1]
    offsets = [cell_ends[:, place - 1] if place else row_starts for place in places]
    return np.insert(data, np.concatenate(offsets), ord(",")).tobytes()


def _table(text: str) -> _Table:
    """Find the text's header, which is the first row with a `step` under any of the usual delimiters."""
    text = re.sub(r"\Asep=.\r?\n", "", text)
    for delimiter in ",;\t":
        rows = _rows(text, delimiter)
        titles: list[list[str]] = []
        for row in islice(rows, _MOST_TITLE_ROWS):
            if _KEY_COLUMN in map(str.strip, row):
                return _Table(delimiter, titles, row, rows)
            titles.append(row)
    rows = _rows(text, ",")
    return _Table(",", [], next(rows, []), rows)


def _rows(text: str, delimiter: str) -> Iterator[list[str]]:
    """Yield the rows that are not blank. Under another delimiter than the comma, decimal commas become points."""
    lines = (line[0] for line in re.finditer(r"[^\r\n]*+(?:\r\n?|\n|\Z)", text))
    rows = (row for row in csv.reader(lines, delimiter=delimiter) if "".join(row).strip())
    if delimiter == ",":
        return rows
    return ([cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell for cell in row] for row in rows)


def _rearranged(rows: Iterable[list[str]], header: list[str], columns: list[str]) -> Iterator[Sequence[str]]:
    """Each row in the order of `columns`. Cells beyond the header, as of two rows run together, stay at the end."""
    places: dict[str, list[int]] = {}
    for place, name in enumerate(header):
        places.setdefault(name, []).append(place)
    width = len(header)
    # A new column takes place -1, where an empty cell is put below. The last -1 makes `pick` give a tuple even for one
    # column.
    pick = itemgetter(*(places[name].pop(0) if name in places else -1 for name in columns), -1)
    for row in rows:
        yield (*pick([*row, *[""] * (width - len(row)), ""])[:-1], *row[width:])


@contextmanager
def _cells_of_any_length() -> Iterator[None]:
    earlier = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(earlier)
