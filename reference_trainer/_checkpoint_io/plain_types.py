"""Keeps this package's classes out of checkpoint files, so that they open where it is not installed."""

import copy
import dataclasses
from argparse import Namespace
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from reference_trainer._base.states import RunningStage, TrainerFn, TrainerStatus
from reference_trainer.hyperparameters import AttributeDict

_OWN_ENUMS = frozenset((RunningStage, TrainerFn, TrainerStatus))
_LEAVES = frozenset((int, float, str, Tensor))
_PLACES_KEY = "hookspec_attribute_dicts"

Place = tuple[Any, ...]
"""The keys, indices and attribute names that lead from the checkpoint to a value."""


def to_plain_types(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A copy that has dicts for `AttributeDict`s, notes where those were, and has strings for the trainer's enums."""
    places: list[Place] = []

    def plain(value: Any, place: Place) -> Any:
        if type(value) is AttributeDict:
            places.append(place)
            return dict(value)
        if type(value) is dict:
            if not _OWN_ENUMS.isdisjoint(map(type, value)):
                return {_as_text(key): member for key, member in value.items()}
            return value
        return _as_text(value)

    result: dict[str, Any] = converted(checkpoint, plain)
    return {**result, _PLACES_KEY: [tuple(map(_as_text, place)) for place in places]} if places else result


def with_attribute_dicts(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint with its `AttributeDict`s back. A place that an edit of the file has removed is passed over."""
    places = set(checkpoint.pop(_PLACES_KEY, ()))

    def restored(value: Any, place: Place) -> Any:
        return AttributeDict(value) if type(value) is dict and place in places else value

    return converted(checkpoint, restored) if places else checkpoint


def _as_text(value: Any) -> Any:
    return value.value if type(value) in _OWN_ENUMS else value


def converted(checkpoint: dict[str, Any], convert: Callable[[Any, Place], Any], *, tensors: bool = False) -> Any:
    """Return the checkpoint with `convert` applied to its values from the inside out, to plain `tensors` only if asked.

    Only what changes is copied, since the program still uses the rest.
    """
    leaves = _LEAVES - {Tensor} if tensors else _LEAVES
    ancestors: set[int] = set()

    def visit(value: Any, place: Place) -> Any:
        if id(value) in ancestors:  # It contains itself.
            return value
        ancestors.add(id(value))
        changes = {
            key: new
            for key, member in _members(value)
            if type(member) not in leaves and (new := visit(member, (*place, key))) is not member
        }
        ancestors.remove(id(value))
        return convert(_changed(value, changes) if changes else value, place)

    return visit(checkpoint, ())


def _members(value: Any) -> Any:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    is_record = isinstance(value, Namespace | SimpleNamespace) or dataclasses.is_dataclass(type(value))
    return getattr(value, "__dict__", {}).items() if is_record else ()


def _changed(container: Any, changes: dict[Any, Any]) -> Any:
    if isinstance(container, tuple):
        members = [changes.get(index, member) for index, member in enumerate(container)]
        return type(container)(*members) if hasattr(container, "_fields") else type(container)(members)
    duplicate = copy.copy(container)
    members_by_key: Any = duplicate if isinstance(duplicate, dict | list) else vars(duplicate)
    for key, member in changes.items():
        members_by_key[key] = member
    return duplicate
