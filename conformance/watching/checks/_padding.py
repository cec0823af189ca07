"""Tells padding in a table of tokens by its looks, since nothing says which token pads."""

from collections import Counter
from itertools import pairwise, takewhile
from math import log
from typing import NamedTuple

_FEWEST_ROWS = 3
_FEWEST_KINDS = 4
_SHARE = 0.05
_SURPRISE = 25
"""In nats. Tokens that are drawn evenly make such runs less than once in ten billion tables."""


class Padding(NamedTuple):
    token: int
    lengths: list[int]
    """Of each sequence's padding."""
    width: int
    is_at_start: bool
    is_transposed: bool

    @property
    def share(self) -> float:
        return sum(self.lengths) / len(self.lengths) / self.width

    def values_in(self, table: list[list[int]]) -> list[int]:
        """Return what another table of the same shape has where this one is padded."""
        rows = _arranged(table, is_at_start=self.is_at_start, is_transposed=self.is_transposed)
        return [value for row, length in zip(rows, self.lengths, strict=False) for value in row[:length]]


def find_padding(table: list[list[int]], ignored: int | None = None) -> Padding | None:
    """Find runs of one token, of several lengths, at one end of the sequences. It is rare anywhere else."""
    for is_transposed in (False, True):
        for is_at_start in (False, True):
            rows = _arranged(table, is_at_start=is_at_start, is_transposed=is_transposed)
            counted = [kept for row in rows if (kept := [token for token in row if token != ignored])]
            if len(counted) >= _FEWEST_ROWS and (found := _leading_runs(counted)):
                return Padding(*found, len(rows[0]), is_at_start, is_transposed)
    return None


def is_text(table: list[list[int]]) -> bool:
    """Return False for the types of tokens, and for positions, which are the same in each row or move on by one."""
    if len(table) > 2 and all(row[:-1] == later[1:] for row, later in pairwise(table)):
        return False
    columns = list(zip(*table, strict=False))
    are_alike = all(row == table[0] for row in table) or all(column == columns[0] for column in columns)
    return not are_alike and len({value for row in table for value in row}) >= _FEWEST_KINDS


def _arranged(table: list[list[int]], *, is_at_start: bool, is_transposed: bool) -> list[list[int]]:
    """Return the sequences, each with the end in question first."""
    rows = [list(column) for column in zip(*table, strict=False)] if is_transposed else table
    return rows if is_at_start else [row[::-1] for row in rows]


def _leading_runs(rows: list[list[int]]) -> tuple[int, list[int]] | None:
    ends = Counter(row[0] for row in rows if len(row) > 1 and row[0] == row[1])
    if not ends:
        return None
    ((token, count),) = ends.most_common(1)
    lengths = [sum(1 for _ in takewhile(token.__eq__, row)) for row in rows]
    # Rows of nothing else come of reading a table the wrong way, where the same columns are blank in each sample.
    partial = {length for length, row in zip(lengths, rows, strict=True) if length < len(row)}
    if count < max(2, len(rows) / 4) or len(partial) < 2 or sum(lengths) < _SHARE * sum(map(len, rows)):
        return None
    rests = [row[length:] for row, length in zip(rows, lengths, strict=True)]
    values = [value for rest in rests for value in rest]
    # A sequence may also open with the token that pads it.
    is_rare = sum(rest[:-1].count(token) for rest in rests) <= len(values) / 200
    # Labels of frames come in runs too, and may always end on the same one.
    repeats = sum(one == other for rest in rests for one, other in pairwise(rest))
    is_varied = len(set(values)) >= _FEWEST_KINDS and repeats < 0.4 * len(values)
    is_telling = sum(lengths) * log(len(set(values)) + 1) >= _SURPRISE
    return (token, lengths) if is_rare and is_varied and is_telling else None
