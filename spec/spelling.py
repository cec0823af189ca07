"""Finds what a misspelt name was meant to be."""

import difflib
from collections.abc import Iterable


def closest(word: str, known: Iterable[str], *, count: int = 1, cutoff: float = 0.6) -> list[str]:
    """Up to `count` of the `known` names that are at least `cutoff` alike to `word`, the likeliest first."""
    from rapidfuzz import fuzz, process  # Here, because a program without mistakes need not import it.

    # The quick score is never below difflib's, which is the better judge of names but too slow for a long list.
    near = process.extract(word, list(known), scorer=fuzz.ratio, limit=count + 5, score_cutoff=100 * cutoff - 0.01)
    return difflib.get_close_matches(word, [name for name, _, _ in near], count, cutoff)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to add to a message, with its leading space, or nothing if no name is close."""
    return "".join(f" Did you mean {name!r}?" for name in closest(word, known))
