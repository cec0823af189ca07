"""Finds the named numbers in a line of text."""

import re
from collections.abc import Iterator

from conformance.watching.measures.figures import Figure

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_NUMBER = re.compile(
    r"(?<![\w.@-])(?P<number>-?(?:nan|inf|\d+(?:\.(?P<decimals>\d+))?(?:e(?P<exponent>[-+]?\d{1,3}))?))"
    r"(?:\s?/\s?(?P<whole>\d+))?(?![\w:]|\.\d|-\d)(?P<percent> ?%)?",
    re.IGNORECASE,
)
_SEPARATOR = re.compile(r"[,;|\t{]| - |\] |(?:epoch|step|iter\w*|round|fold) \d+[ :]", re.IGNORECASE)
_WRAPPER = re.compile(r"(tensor|np\.float\d+|array)\(")
_AVERAGE_FOLLOWS = re.compile(r"\s*\(\s*\d+\.\d+(e[-+]\d+)?\)")
_AROUND_A_NAME = " \t:='\"*([])>-%"
_MOST_FIGURES = 24


def figures_in(line: str) -> Iterator[Figure]:
    """Yield each number with the words before it. A whole number counts only in percent, or as `part/whole`."""
    line = _WRAPPER.sub("", _COLOUR.sub("", line))
    start = 0
    for _, found in zip(range(_MOST_FIGURES), _NUMBER.finditer(line), strict=False):
        before = line[start : found.start()]
        number = found["number"]
        is_count = number.lstrip("-").isdecimal() and not found["percent"]
        if is_count and not found["whole"] and not before.rstrip().endswith((":", "=")):
            continue  # It may be part of a name, as in "accuracy on 10000 images".
        start = found.end()
        name = _SEPARATOR.split(before.rstrip(_AROUND_A_NAME))[-1].strip(_AROUND_A_NAME)
        if not name or _AVERAGE_FOLLOWS.match(line, start):
            continue
        if is_count and float(found["whole"] or 0):
            yield Figure(name, float(number) / float(found["whole"]))
        elif not is_count and not found["whole"]:
            last_digit = 10.0 ** min(int(found["exponent"] or 0) - len(found["decimals"] or ""), 300)
            # A whole percentage is mostly cut off, and not rounded.
            error = last_digit / 2 if found["decimals"] else last_digit
            yield Figure(name, float(number), error, bool(found["percent"]))
