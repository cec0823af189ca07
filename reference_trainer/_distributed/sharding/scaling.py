"""Makes torch's `GradScaler` work on gradients that are sharded in different ways, or only in part."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from reference_trainer._base.shards import local_part

Overflows = dict[torch.device, Tensor]


@contextmanager
def agreeing_on_overflows(scaler: Any, device: torch.device) -> Iterator[None]:
    """In this block, the scaler unscales each rank's own parts, and an overflow in any of them counts on all ranks."""
    vars(scaler)["_unscale_grads_"] = partial(_unscale, scaler._unscale_grads_, device)
    try:
        yield
    finally:
        del vars(scaler)["_unscale_grads_"]


def _unscale(unscale: Callable[..., Overflows], device: torch.device, optimizer: Any, *arguments: Any) -> Overflows:
    """Run the scaler's own `unscale` on this rank's parts of the gradients, and agree on an overflow."""
    stand_ins = []
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        if parameter.grad is not None:
            stand_in = local_part(parameter.grad)
            stand_in.grad = local_part(parameter.grad)
            stand_ins.append(stand_in)
    overflows = unscale(SimpleNamespace(param_groups=[{"params": stand_ins}]), *arguments)
    anywhere = torch.zeros((), device=device)
    for overflow in overflows.values():
        anywhere += overflow.to(device).sum()
    dist.all_reduce(anywhere)
    for overflow in overflows.values():
        overflow.copy_(anywhere.clamp(max=1))
    return overflows
