"""Reads the whole state of a run as plain numbers."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from conformance.scenario.models import State


def whole_state(network: torch.nn.Module, optimizer: Any, scheduler: Any, callbacks: Mapping[str, Any]) -> State:
    """Return all the numbers of the model, its optimizer, its scheduler and the callbacks."""
    names = {parameter: name.removesuffix("_orig") for name, parameter in network.named_parameters()}
    buffers = dict(network.named_buffers())
    # A pruned parameter counts as the layer uses it.
    weights = {name: parameter.detach() * buffers.get(f"{name}_mask", 1) for parameter, name in names.items()}
    optimized: dict[str, Any] = {}
    for group in optimizer.param_groups if optimizer else ():
        options = {key: value for key, value in group.items() if key != "params"}
        optimized |= {names[parameter]: options | optimizer.state.get(parameter, {}) for parameter in group["params"]}
    parts = {
        "weights": weights,
        "buffers": buffers,
        "trainability": {name: parameter.requires_grad for parameter, name in names.items()},
        "optimizer": optimized,
        "schedule": scheduler.state_dict() if scheduler else {},
        "callbacks": callbacks,
    }
    return {part: dict(numbers(values)) for part, values in parts.items()}


def numbers(nested: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, list[float]]]:
    """Yield each number, tensor or list of numbers in there, with its dotted name. Text and `None` are left out."""
    for key, value in nested.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from numbers(value, f"{name}.")
        elif hasattr(value, "tolist"):
            yield name, [float(member) for member in value.reshape(-1).tolist()]
        elif isinstance(value, int | float):
            yield name, [float(value)]
        elif isinstance(value, list | tuple) and all(isinstance(member, int | float) for member in value):
            yield name, [float(member) for member in value]
        elif isinstance(value, list | tuple):
            yield from numbers(dict(enumerate(value)), f"{name}.")
