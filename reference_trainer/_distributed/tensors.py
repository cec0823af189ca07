"""The collectives on tensors that programs call through the strategy. They run on the device."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._distributed.host_group import HostGroup

_OPERATIONS = {"sum": "SUM", "mean": "SUM", "avg": "SUM", "max": "MAX", "min": "MIN", "product": "PRODUCT"}


def reduce(ranks: HostGroup, tensor: Tensor, group: Any, operation: Any, call: str = "`reduce`") -> Tensor:
    """Return the sum, mean, maximum, minimum or product of the ranks' tensors. `call` names the caller in errors."""
    name = "sum" if operation is None else str(getattr(operation, "name", operation)).lower()
    if name not in _OPERATIONS:
        raise MisconfigurationException(f"`reduce_op={operation!r}` is not valid. Use one of {list(_OPERATIONS)}.")
    _check_alike(ranks, call, tensor, group)
    result = tensor.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(result, getattr(dist.ReduceOp, _OPERATIONS[name]), group)
    return result / dist.get_world_size(group) if name in ("mean", "avg") else result


def all_gather(ranks: HostGroup, tensor: Tensor, group: Any, sync_grads: bool) -> Tensor:
    """Return the ranks' tensors, stacked along a new first dimension."""
    _check_alike(ranks, "`all_gather`", tensor, group)
    gathered: Tensor = _Gather.apply(tensor if sync_grads else tensor.detach(), group)  # type: ignore[no-untyped-call]
    return gathered


def sum_over_ranks(tensor: Tensor, group: Any = None) -> Tensor:
    """Return the sum of the ranks' tensors, in a way that gradients flow through."""
    total: Tensor = _Sum.apply(tensor, group)  # type: ignore[no-untyped-call]
    return total


def _check_alike(ranks: HostGroup, call: str, tensor: Tensor, group: Any) -> None:
    """Raise unless the tensor has one shape and dtype on all ranks.

    Gloo aborts the process on tensors that differ, and NCCL hangs. A smaller group has no meeting to ask at.
    """
    if group is not None and dist.get_world_size(group) < ranks.size:
        return
    form = (*tensor.shape, tensor.dtype.itemsize, tensor.is_floating_point())
    if len(set(ranks.meet(call, hash(form)))) > 1:
        forms = ranks.gather(call, f"{tuple(tensor.shape)} {tensor.dtype}")
        raise MisconfigurationException(
            f"{call} needs one shape and dtype on all ranks, but they have {', '.join(forms)}. Evaluation does not "
            "pad its shards: gather with `torch.distributed.all_gather_object` or a torchmetrics object instead."
        )


class _Gather(torch.autograd.Function):
    """`all_gather` with a backward pass: each rank gets the sum of the gradients of its own part."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, group: Any) -> Tensor:
        context.group = group
        tensor = tensor.contiguous()
        parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
        dist.all_gather(parts, tensor, group)
        return torch.stack(parts)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return sum_over_ranks(gradient, context.group)[dist.get_rank(context.group)], None


class _Sum(torch.autograd.Function):
    """`all_reduce` with a backward pass, which sums the gradients in the same way."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, group: Any) -> Tensor:
        context.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return sum_over_ranks(gradient, context.group), None
