"""Keeps tables small, so that a run of any length takes constant memory."""

from typing import Any

KEPT = 2000
"""The most items in any one collection."""
FIRST_ROUNDS = 32
"""How many rounds are examined at the start of a run. In a round, each optimizer updates at most once."""


def forget_oldest(table: dict[Any, Any], keep: int = 64) -> None:
    """Remove the entries that were added first, until `keep` are left."""
    while len(table) > keep:
        del table[next(iter(table))]
