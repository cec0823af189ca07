"""Stands in for the parts of Lightning that this trainer lacks.

Programs often import more than they use, so importing such a class works. Constructing it is refused by name.
"""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NoReturn

from reference_trainer._base.errors import MisconfigurationException


def refusing(module: str, advice_by_names: Mapping[str, str]) -> Callable[[str], Any]:
    """A `__getattr__` for `module`. Each key holds class names, separated by spaces; its value says what to do."""
    advice = {name: text for names, text in advice_by_names.items() for name in names.split()}

    @cache
    def stand_in(name: str) -> type:
        if name not in advice:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")

        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            raise MisconfigurationException(f"`{name}` is not part of the reference trainer. {advice[name]}")

        return type(name, (), {"__new__": refuse, "__module__": module})

    return stand_in


def missing_attribute(name: str, advice: str) -> property:
    """Return a property that can be neither read nor assigned, and says what to do instead."""

    def refuse(self: object, *assigned: object) -> NoReturn:
        raise AttributeError(f"`{type(self).__name__}.{name}` is not part of the reference trainer. {advice}")

    return property(refuse, refuse)
