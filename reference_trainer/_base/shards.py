"""Tensors of which each rank holds a part: torch's `DTensor`, which is imported only by runs that shard."""

import sys
from typing import Any, Protocol

import torch
from torch import Tensor

Box = tuple[slice, ...]
"""A part of a tensor: one slice for each dimension."""


class Readable(Protocol):
    """A whole tensor, in memory or in files, from which any part can be taken."""

    @property
    def shape(self) -> torch.Size: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def __getitem__(self, box: Box, /) -> Tensor: ...


class OfEachRank:
    """A value in a checkpoint that every rank has one of, and that is too large to send to the first without need.

    When the checkpoint is read, a list by rank stands in its place.
    """

    def __init__(self, value: object) -> None:
        self.value = value


def is_sharded(value: object) -> bool:
    tensors = sys.modules.get("torch.distributed.tensor")
    return tensors is not None and isinstance(value, tensors.DTensor)


def local_part(tensor: Any) -> Tensor:
    """Return what this rank holds of the tensor, without a copy."""
    with torch.no_grad():
        part: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return part.detach()


def whole(value: Any) -> Any:
    """Return a sharded tensor put together, which all of its ranks have to ask for, and anything else as it is."""
    return value.full_tensor() if is_sharded(value) else value


def own_box(tensor: Any) -> Box:
    """Return where in the whole tensor this rank's part lies."""
    if not is_sharded(tensor):
        return whole_box(tensor.shape)
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))


def whole_box(shape: torch.Size) -> Box:
    return tuple(slice(0, size) for size in shape)


def take_own_part(target: Tensor, source: Readable) -> None:
    """Fill this rank's part of `target` from the whole tensor."""
    part = local_part(target)
    if part.numel():
        with torch.no_grad():
            part.copy_(source[own_box(target)])


def placed_like(template: Any, source: Any) -> Tensor:
    """Return the values of `source`, shared out among the ranks as `template` is. The two have one shape."""
    if is_sharded(source):
        is_alike = is_sharded(template) and template.device_mesh == source.device_mesh
        if is_alike and template.placements == source.placements:
            return source  # type: ignore[no-any-return]
        source = source.full_tensor()
    placed = torch.empty_like(template.detach(), dtype=source.dtype)
    take_own_part(placed, source)
    return placed


def without_partial_sums(tensor: Any) -> Any:
    """Return the tensor with its terms added up, where ranks hold terms of a sum and not parts of it."""
    if not (is_sharded(tensor) and any(placement.is_partial() for placement in tensor.placements)):
        return tensor
    replicate = sys.modules["torch.distributed.tensor"].Replicate()
    placements = [replicate if placement.is_partial() else placement for placement in tensor.placements]
    return tensor.redistribute(placements=placements)
