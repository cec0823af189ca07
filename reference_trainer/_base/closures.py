"""Reads the variables that a nested function has captured."""

from contextlib import suppress
from types import FunctionType
from typing import Any


def closure_of(function: FunctionType) -> dict[str, Any]:
    """Return the captured variables by name, without those that have not been assigned yet."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            values[name] = cell.cell_contents
    return values
