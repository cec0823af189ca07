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
    """In this block, the module's batch norm layers use the statistics of all ranks.

    The layers stay in place, so that names, optimizers and references to them hold.
    """
    layers = [layer for layer in module.modules() if type(layer).forward is _PLAIN_FORWARD]
    for layer in layers:
        vars(layer)["forward"] = partial(_forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _forward(layer: Any, batch: Tensor) -> Tensor:
    """Normalise the batch with the mean and variance of all ranks' batches, and update the running statistics."""
    if not (layer.training and dist.is_initialized()):
        return _PLAIN_FORWARD(layer, batch)
    if batch.is_cuda:  # Torch has kernels for this, but none for the CPU.
        twin = nn.SyncBatchNorm.__new__(nn.SyncBatchNorm)
        vars(twin).update(vars(layer), process_group=None)
        return nn.SyncBatchNorm.forward(twin, batch)
    layer._check_input_dim(batch)  # noqa: SLF001
    all_but_channels = [0, *range(2, batch.dim())]
    per_channel = (-1, *[1] * (batch.dim() - 2))
    precise = batch.double()  # The variance is a difference of large sums.
    own_sums = precise.sum(all_but_channels)
    sums, squares, counts = sum_over_ranks(
        torch.stack(
            [
                own_sums,
                precise.square().sum(all_but_channels),
                torch.full_like(own_sums, batch.numel() // len(own_sums)),
            ]
        )
    )
    mean = sums / counts
    variance = (squares / counts - mean.square()).clamp(min=0)
    if layer.track_running_stats:
        with torch.no_grad():
            layer.num_batches_tracked += 1
            weight = 1 / float(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
            layer.running_mean.lerp_(mean.to(layer.running_mean), weight)
            layer.running_var.lerp_((variance * counts / (counts - 1)).to(layer.running_var), weight)
    result = (precise - mean.view(per_channel)) * (variance + layer.eps).rsqrt().view(per_channel)
    if layer.weight is not None:
        result = result * layer.weight.view(per_channel)
    if layer.bias is not None:
        result = result + layer.bias.view(per_channel)
    return result.to(batch.dtype)  # type: ignore[no-any-return]
