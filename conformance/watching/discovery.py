"""Finds classes by the folder that they are in, so that a new one needs no entry in a list."""

import pkgutil
from importlib import import_module
from typing import TypeVar

_Base = TypeVar("_Base")


def classes_in(package: str, base: type[_Base]) -> list[type[_Base]]:
    """Return the subclasses of `base` that the package's modules define. Private modules are passed over."""
    found = []
    for entry in pkgutil.iter_modules(import_module(package).__path__):
        if entry.name.startswith("_"):
            continue
        module = import_module(f"{package}.{entry.name}")
        for value in vars(module).values():
            if isinstance(value, type) and issubclass(value, base) and value.__module__ == module.__name__:
                found.append(value)
    return found
