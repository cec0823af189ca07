"""Walks the nested containers that batches come in."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_CPU = torch.device("cpu")


def map_members(container: Any, change: Callable[..., Any], *args: Any) -> Any:
    """A copy of `container`, of its type, with `change` applied to each member. Other values pass as they are."""
    kind = type(container)
    if kind is list or kind is tuple:
        return kind([change(member, *args) for member in container])
    if isinstance(container, Mapping):
        members = {key: change(member, *args) for key, member in container.items()}
        if kind is dict:
            return members
        if not isinstance(container, MutableMapping):
            return kind(members)
        duplicate = copy.copy(container)
        for key, member in members.items():
            duplicate[key] = member
        return duplicate
    if isinstance(container, list | tuple | deque | set):
        changed = [change(member, *args) for member in container]
        return kind(*changed) if hasattr(container, "_fields") else kind(changed)
    if _is_dataclass_instance(container):
        record = copy.copy(container)
        for name, member in _fields(container):
            object.__setattr__(record, name, change(member, *args))  # Frozen ones too.
        return record
    return container


def move_to_device(batch: Any, device: torch.device) -> Any:
    """The batch with everything that has a `.to()` moved to `device`."""
    kind = type(batch)
    if kind is list or kind is tuple:
        if device == _CPU:  # The usual batch is there already, which takes no call of torch to see.
            for member in batch:
                if type(member) is not Tensor or not member.is_cpu:
                    break
            else:
                return kind(batch)
        return kind([move_to_device(member, device) for member in batch])
    if isinstance(batch, Tensor):
        # A copy to the CPU has to block, or its result could be read before it has arrived.
        return batch.to(device, non_blocking=device.type == "cuda")
    if callable(getattr(batch, "to", None)):
        moved = batch.to(device)
        return batch if moved is None else moved
    return map_members(batch, move_to_device, device)


def cast_floats(batch: Any, dtype: torch.dtype) -> Any:
    """Return the batch with each floating-point tensor in that dtype."""
    if isinstance(batch, Tensor):
        return batch.to(dtype) if batch.is_floating_point() else batch
    return map_members(batch, cast_floats, dtype)


def batch_sizes(batch: Any) -> list[int]:
    """The leading dimension of each tensor in the batch."""
    members: Any = batch
    if type(batch) is not list and type(batch) is not tuple:
        members = (batch,) if isinstance(batch, Tensor) else _members(batch)
    sizes = []
    for member in members:
        if isinstance(member, Tensor):
            shape = member.shape
            sizes.append(shape[0] if shape else 1)
        else:
            sizes += batch_sizes(member)
    return sizes


def _members(batch: Any) -> Iterable[Any]:
    """Return what a container holds, or nothing for any other value."""
    if isinstance(batch, Mapping):
        return batch.values()
    if _is_dataclass_instance(batch):
        return [member for _, member in _fields(batch)]
    # Walking an iterator would use it up, and text and arrays hold no tensors.
    if isinstance(batch, Iterable) and not isinstance(batch, str | bytes | np.ndarray | Iterator):
        return batch
    return ()


def _is_dataclass_instance(candidate: Any) -> bool:
    return dataclasses.is_dataclass(candidate) and not isinstance(candidate, type)


def _fields(record: Any) -> list[tuple[str, Any]]:
    return [
        (field.name, getattr(record, field.name)) for field in dataclasses.fields(record) if hasattr(record, field.name)
    ]
