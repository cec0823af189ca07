"""Fits names and times into the columns of a terminal."""

import unicodedata

WIDTH = 100


def fitted(name: str, columns: int) -> str:
    """`name` on one line of exactly that many columns. A long one loses its middle, since both ends tell."""
    text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in name)
    if _columns(text) > columns:
        head = _within(text, (columns - 3) // 3)
        text = f"{head}...{_within(text[::-1], columns - 3 - _columns(head))[::-1]}"
    return text + " " * (columns - _columns(text))


def duration(seconds: float) -> str:
    """Three digits and a unit, in at most 7 columns."""
    for unit, size in (("us", 1e-6), ("ms", 1e-3), ("s", 1), ("min", 60)):
        if (amount := seconds / size) < 999.5:
            return f"{amount:.{2 if amount < 9.995 else 1 if amount < 99.95 else 0}f}{unit}"
    return f"{seconds / 3600:.0f}h"


def count(number: int) -> str:
    """In at most 8 columns."""
    return str(number) if number < 10**8 else f"{number:.2e}"


def wrapped(items: list[str]) -> list[str]:
    """The items on as few lines as they need, none of them broken."""
    lines: list[str] = []
    for item in items:
        if lines and len(lines[-1]) + len(item) + 2 <= WIDTH:
            lines[-1] += f"  {item}"
        else:
            lines.append(item)
    return lines


def _columns(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(each) in "WF" else 1 for each in text)


def _within(text: str, columns: int) -> str:
    text = text[:columns]
    while _columns(text) > columns:
        text = text[:-1]
    return text
