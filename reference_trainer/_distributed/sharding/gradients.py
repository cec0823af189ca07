"""A rank's gradients as a checkpoint holds them: plain tensors, which only a run with the same layout can take back."""

from typing import Any, TypedDict

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from reference_trainer._base.shards import is_sharded, local_part, placed_like
from reference_trainer._distributed.sharding.units import Units


class Packed(TypedDict):
    values: Tensor
    is_term: list[bool]
    """For each dimension of its mesh, whether the ranks along it hold terms of a sum."""


class RankGradients(TypedDict):
    """Each list has an entry for every parameter of the optimizers."""

    shapes: list[list[int]]
    """Of this rank's part of the parameter."""
    gradients: list[Packed | None]
    pending: list[Packed | None]
    """What FSDP holds for the whole parameter, and has not exchanged yet."""
    owing: list[int]


def pack(parameters: list[Tensor], units: Units) -> RankGradients:
    """Return this rank's gradients of the parameters, exchanged or not, as plain tensors."""
    pending: list[Packed | None] = []
    for parameter in parameters:
        gradient = units.pending_gradient(parameter) if parameter in units else None
        pending.append(None if gradient is None else _packed(gradient, units.whole_parameter(parameter)))
    return {
        "shapes": _shapes(parameters),
        "gradients": [None if own.grad is None else _packed(own.grad, own) for own in parameters],
        "pending": pending,
        "owing": units.owing(),
    }


def fits(saved: RankGradients, parameters: list[Tensor], units: Units) -> bool:
    """Whether the gradients were saved with the layout that the parameters have now."""
    if saved["shapes"] != _shapes(parameters):
        return False
    return all(own in units or pending is None for own, pending in zip(parameters, saved["pending"], strict=True))


def unpack(saved: RankGradients, parameters: list[Tensor], units: Units) -> None:
    """Put back what `pack` has returned."""
    if saved["owing"]:
        units.prepare_for_pending()
        units.expect_exchange(saved["owing"])
    for parameter, gradient, pending in zip(parameters, saved["gradients"], saved["pending"], strict=True):
        parameter.grad = None if gradient is None else _unpacked(gradient, parameter).to(parameter.dtype)
        if pending is not None:
            units.set_pending_gradient(parameter, _unpacked(pending, units.whole_parameter(parameter)))


def share_out(wholes: list[Tensor | None], parameters: list[Tensor], units: Units, *, are_exchanged: bool) -> None:
    """Take up this rank's gradients of the whole parameters, which a run with another layout has saved."""
    if not are_exchanged:
        units.prepare_for_pending()
        units.expect_exchange(range(len(units)))
    for parameter, gradient in zip(parameters, wholes, strict=True):
        parameter.grad = None
        if gradient is None:
            continue
        if parameter in units and not are_exchanged:
            units.set_pending_gradient(parameter, placed_like(units.whole_parameter(parameter), gradient))
        else:
            parameter.grad = placed_like(parameter, gradient.to(parameter.dtype))


def _shapes(parameters: list[Tensor]) -> list[list[int]]:
    return [list(local_part(parameter).shape) for parameter in parameters]


def _packed(gradient: Any, parameter: Any) -> Packed:
    if not is_sharded(gradient):
        return {"values": gradient, "is_term": []}
    pairs = list(zip(gradient.placements, parameter.placements, strict=True))
    is_term = [placement.is_partial() and of_parameter.is_replicate() for placement, of_parameter in pairs]
    placements = _placements(parameter, is_term)
    if tuple(placements) != gradient.placements:
        gradient = gradient.redistribute(placements=placements)
    return {"values": local_part(gradient), "is_term": is_term}


def _unpacked(packed: Packed, parameter: Any) -> Tensor:
    values = packed["values"].to(parameter.device, copy=True)
    if not is_sharded(parameter):
        return values
    if not any(packed["is_term"]):  # `from_local` would move an offloaded one to the mesh's device.
        gradient = torch.empty_like(parameter, dtype=values.dtype, requires_grad=False)
        local_part(gradient).copy_(values)
        return gradient
    placements = _placements(parameter, packed["is_term"])
    shape = parameter.shape
    stride = parameter.stride()
    return DTensor.from_local(values, parameter.device_mesh, placements, shape=shape, stride=stride)


def _placements(parameter: Any, is_term: list[bool]) -> list[Any]:
    return [Partial() if term else placement for term, placement in zip(is_term, parameter.placements, strict=True)]
