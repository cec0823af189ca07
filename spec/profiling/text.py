"""Fits names and times into the columns of a terminal."""

import sys
import textwrap
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

WIDTH = 100


def fitted(name: str, columns: int) -> str:
    """Return `name` on one line of exactly that many columns. A long one loses its middle, since both ends tell."""
    text = _printable(name)
    if text.isascii() and len(text) <= columns:
        return text.ljust(columns)
    if _columns(text) > columns:
        head = _within(text, (columns - 3) // 3)
        text = f"{head}...{_within(text[::-1], columns - 3 - _columns(head))[::-1]}"
    return text + " " * (columns - _columns(text))


def cut(text: str) -> str:
    """Return a text on one line of at most `WIDTH` columns. A long one loses its end."""
    text = _printable(text)
    return text if _columns(text) <= WIDTH else f"{_within(text, WIDTH - 3)}..."


def fitted_apart(names: Iterable[str], columns: int) -> dict[str, str]:
    """Return each name `fitted`, and no two alike. Where two would be, they keep the place at which they differ."""
    names = dict.fromkeys(names)
    alike = defaultdict(list)
    for name in names:
        alike[fitted(name, columns)].append(name)
    shown = dict.fromkeys(names, "")
    for text, group in alike.items():
        differ_at = _first_difference(group) if len(group) > 1 else 0
        head = columns // 4
        for name in group:
            short = text
            if len(group) > 1 and differ_at > 2 * head:
                short = fitted(f"{name[:head]}...{fitted(name[differ_at - 4 :], columns - head - 3).rstrip()}", columns)
            elif len(group) > 1:
                short = fitted(f"{name[: 2 * head + 4]}...{name[2 * head + 7 - columns :]}", columns)
            if short in shown.values():
                short = fitted(f"{text.rstrip()} ({list(names).index(name) + 1})", columns)
            shown[name] = short
    return shown


def paragraph(text: str, most_lines: int) -> list[str]:
    """Break a text into lines of at most `WIDTH` columns. One that needs too many loses its middle."""
    text = _printable(text)
    width = WIDTH * len(text) // _columns(text)
    while len(lines := textwrap.wrap(text, width, break_on_hyphens=False)) > most_lines:
        text = fitted(text, min(_columns(text), most_lines * WIDTH) - 10)
    return [fitted(line, WIDTH).rstrip() for line in lines]


def print_anywhere(text: str) -> None:
    """Print, also where the console's encoding lacks a character of a span's name."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def duration(seconds: float) -> str:
    """Return three digits and a unit, in at most 7 columns."""
    for unit, size in (("us", 1e-6), ("ms", 1e-3), ("s", 1), ("min", 60)):
        if (amount := seconds / size) < 999.5:
            decimals = (amount < 9.995) + (amount < 99.95)
            return f"{amount:.{decimals}f}{unit}"
    return f"{seconds / 3600:.0f}h"


def count(number: int) -> str:
    """Return a count in at most 8 columns."""
    return str(number) if number < 10**8 else f"{number:.2e}"


def wrapped(items: list[str]) -> list[str]:
    """Put the items on as few lines as they need, none of them broken."""
    lines: list[str] = []
    for item in items:
        if lines and len(lines[-1]) + len(item) + 2 <= WIDTH:
            lines[-1] += f"  {item}"
        else:
            lines.append(item)
    return lines


def _first_difference(names: list[str]) -> int:
    """Return the first place at which the names differ, or 0 if the first is the start of all the others."""
    return next((at for at in range(len(names[0])) if len({name[at : at + 1] for name in names}) > 1), 0)


def _printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _columns(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def _within(text: str, columns: int) -> str:
    text = text[:columns]
    while _columns(text) > columns:
        text = text[:-1]
    return text
