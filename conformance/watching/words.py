"""Phrases and names that several findings and reports use."""

from collections.abc import Iterable

_MOST_NAMED = 3
_WRAPPERS = ("module", "_orig_mod", "_forward_module")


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


def counted(count: int, noun: str) -> str:
    """Return such as "1 update" or "2,000 backward passes"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}{'es' if noun.endswith('s') else 's'}"
