"""Methods that are put on the user's module for the length of one call of the trainer."""

from collections.abc import Callable
from typing import Any, Literal

Purpose = Literal["dispatch", "compile"]
_RECORD = "_methods_replaced"


def patch(instance: object, purpose: Purpose, name: str, call: Callable[..., Any]) -> None:
    attributes = vars(instance)
    attributes.setdefault(_RECORD, {}).setdefault(purpose, {})[name] = attributes.get(name)
    attributes[name] = call


def unpatch(attributes: dict[str, Any], *purposes: Purpose) -> dict[str, Any]:
    """Undo the patches in an instance's `__dict__`, or in a copy of it."""
    record = dict(attributes.pop(_RECORD, {}))
    for purpose in purposes:
        for name, assigned in record.pop(purpose, {}).items():
            if assigned is None:
                del attributes[name]
            else:
                attributes[name] = assigned
    if record:
        attributes[_RECORD] = record
    return attributes
