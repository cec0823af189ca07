"""`sync_batchnorm`: batch norm layers take their statistics from the batches of all ranks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from reference_trainer._distributed.tensors import sum_over_ranks

_PLAIN_FORWARD = nn.BatchNorm1d.forward  # All of torch's batch norm layers share it.


@contextmanager
def synchronized(module: nn.Module) -> Iterator[None]:
    """The layers stay in place, so that names, optimizers and references to them hold."""
    layers = [each for each in module.modules() if type(each).forward is _PLAIN_FORWARD]
    for layer in layers:
        vars(layer)["forward"] = partial(_forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _forward(layer: Any, batch: Tensor) -> Tensor:
    if not (layer.training and dist.is_initialized()):
        return _PLAIN_FORWARD(layer, batch)
    if batch.is_cuda:  # Torch has kernels for this, but none for the CPU.
        twin = nn.SyncBatchNorm.__new__(nn.SyncBatchNorm)
        vars(twin).update(vars(layer), process_group=None)
        return nn.SyncBatchNorm.forward(twin, batch)
    layer._check_input_dim(batch)  # noqa: SLF001
    others, shape = [0, *range(2, batch.dim())], (-1, *[1] * (batch.dim() - 2))
    precise = batch.double()  # The variance is a difference of large sums.
    own = precise.sum(others)
    sums, squares, counts = sum_over_ranks(
        torch.stack([own, precise.square().sum(others), torch.full_like(own, batch.numel() // len(own))])
    )
    mean = sums / counts
    variance = (squares / counts - mean.square()).clamp(min=0)
    if layer.track_running_stats:
        with torch.no_grad():
            layer.num_batches_tracked += 1
            weight = 1 / float(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
            layer.running_mean.lerp_(mean.to(layer.running_mean), weight)
            layer.running_var.lerp_((variance * counts / (counts - 1)).to(layer.running_var), weight)
    result = (precise - mean.view(shape)) * (variance + layer.eps).rsqrt().view(shape)
    if layer.weight is not None:
        result = result * layer.weight.view(shape)
    if layer.bias is not None:
        result = result + layer.bias.view(shape)
    return result.to(batch.dtype)  # type: ignore[no-any-return]
