"""Lengths of time, in the forms that Lightning's arguments take."""

import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

Duration = str | timedelta | Mapping[str, float]
DURATION_FORMS = '"DD:HH:MM:SS", a `timedelta`, or a dict of its arguments'


def read_duration(given: Any) -> timedelta | None:
    """Return `given` as a `timedelta`, or `None` if it has none of the forms, or is negative."""
    if isinstance(given, str) and re.fullmatch(r"\d+(:\d\d){3}", given.strip()):
        given = dict(zip(("days", "hours", "minutes", "seconds"), map(int, given.split(":")), strict=True))
    if isinstance(given, Mapping):
        try:
            given = timedelta(**given)
        except (OverflowError, TypeError, ValueError):
            return None
    return given if isinstance(given, timedelta) and given >= timedelta() else None
