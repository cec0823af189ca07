"""Phrases and names that several findings and reports use."""

import re
from collections.abc import Iterable

_MOST_NAMED = 3
_WRAPPERS = ("module", "_orig_mod", "_forward_module")
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|\W")


def listed(names: Iterable[str]) -> str:
    """Return the first few of these names, and how many more there are."""
    distinct = list(dict.fromkeys(names))
    text = ", ".join(distinct[:_MOST_NAMED])
    if len(distinct) > _MOST_NAMED:
        text += f" and {len(distinct) - _MOST_NAMED:,} more"
    return text


def unwrapped_name(name: str) -> tuple[str, ...]:
    """Return the parts of a parameter's name, without those that wrappers of its model add."""
    return tuple(word for word in name.split(".") if word not in _WRAPPERS)


def has_word(name: str, words: str) -> bool:
    """Return whether a pattern matches whole words of a name, once that is in lower case with `_` between its words."""
    return re.search(rf"(?<![a-z])({words})(?![a-z])", _WORD_START.sub("_", name).lower()) is not None


def counted(count: int, noun: str) -> str:
    """Return such as "1 update" or "2,000 backward passes"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}{'es' if noun.endswith('s') else 's'}"
