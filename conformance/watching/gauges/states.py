"""Reads state dicts and the checkpoints that hold them, without running any code of theirs."""

from collections.abc import Container
from itertools import islice
from typing import Any

import torch
from torch import nn

from conformance.watching.events import Shape
from conformance.watching.gauges.ledger import size_of
from conformance.watching.gauges.rates import highest_rate
from conformance.watching.measures.state import SavedOptimizer, SavedSchedule
from conformance.watching.runtime.static import is_a, parts_of
from conformance.watching.runtime.tensors import (
    copy_some_values,
    identity_of,
    is_sharded,
    readable,
    shape_of,
    version_of,
)
from conformance.watching.runtime.values import unseen
from conformance.watching.sensors.models import modules_of, own_parameters

_MOST_REORDERED = 2**24
PROBES = 8
"""How many of a state's tensors stand for all."""
_MOST_PARTS = 64
_DEEPEST = 4


def describe_optimizer(state: Any) -> SavedOptimizer | None:
    """Return `None` unless this is an optimizer's `state_dict()` or its `__dict__`."""
    groups = dict.get(state, "param_groups") if is_a(state, dict) else None
    if type(groups) is not list or not all(is_a(group, dict) for group in groups):
        return None
    parameters = sum(len(list(parts_of(dict.get(group, "params")) or ())) for group in groups)
    has_state = any(is_a(entry, dict) and dict.__len__(entry) for entry in parts_of(dict.get(state, "state")) or ())
    return SavedOptimizer(highest_rate(groups), highest_rate(groups, "initial_lr"), parameters, has_state)


def describe_schedule(state: dict[Any, Any]) -> SavedSchedule | None:
    """Return `None` unless this is a scheduler's `state_dict()`."""
    position = dict.get(state, "last_epoch")
    if type(position) is not int:
        return None
    return SavedSchedule(frozenset(name for name in dict.keys(state) if type(name) is str), position)


def key_of(tensors: list[torch.Tensor]) -> int:
    """Return what tells one `state_dict()` from another, and from a deep copy."""
    return hash(tuple(map(id, tensors[:PROBES])))


def is_own_memory(given: dict[str, torch.Tensor], module: nn.Module) -> bool:
    """Return whether a state's tensors are the module's very parameters."""
    own = parameters_of(module)
    return bool(own) and all(name in given and identity_of(given[name]) == identity_of(own[name]) for name in own)


def tables_in(value: Any, depth: int = _DEEPEST) -> list[dict[Any, Any]]:
    """Return the dicts that a checkpoint is made of."""
    tables = [value] if is_a(value, dict) else []
    if depth and not (tables and dict.__contains__(value, "param_groups")):
        for part in islice(parts_of(value) or (), _MOST_PARTS):
            tables += tables_in(part, depth - 1)
    return tables


def tensors_of(state: Any) -> dict[str, torch.Tensor]:
    items = dict.items(state) if is_a(state, dict) else ()
    return {name: value for name, value in items if type(name) is str and is_a(value, torch.Tensor)}


def parameters_of(module: nn.Module) -> dict[str, torch.Tensor]:
    return {
        f"{path}.{name}".removeprefix("."): tensor
        for path, inner in modules_of(module)
        for name, tensor in own_parameters(inner)
    }


def layers_filled(module: nn.Module, missing_keys: Container[str]) -> frozenset[int]:
    """Return the ids of the layers that a load has given any parameter of their own."""
    return frozenset(
        id(inner)
        for path, inner in modules_of(module)
        if any(f"{path}.{name}".removeprefix(".") not in missing_keys for name, _ in own_parameters(inner))
    )


def shapes_of(tensors: dict[str, torch.Tensor], names: list[str]) -> dict[str, Shape]:
    return {name: tuple(shape_of(tensors[name]) or ()) for name in names if name in tensors and size_of(tensors[name])}


def versions_of(tensors: list[torch.Tensor]) -> int:
    return sum(map(version_of, tensors[:: len(tensors) // PROBES + 1]))


def some_floats(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """Return a few values, from places that do not depend on the tensor's layout in memory."""
    if tensor is None or is_sharded(tensor):
        return None
    with unseen():
        values = readable(tensor)
        if values is None or not values.is_floating_point():
            return None
        if not values.is_contiguous() and values.numel() > _MOST_REORDERED:
            return None
        in_order = values.detach().contiguous()
    return copy_some_values(in_order)
