"""Clips gradients, whether they are whole or shared out among ranks."""

from collections import defaultdict

import torch
from torch import Tensor

from reference_trainer._base.shards import is_sharded, local_part, whole, without_partial_sums


def clip_by_norm(parameters: list[Tensor], limit: float) -> None:
    """Scale the gradients so that the norm of all of them together, over all ranks, is at most `limit`."""
    if not any(map(is_sharded, parameters)):
        torch.nn.utils.clip_grad_norm_(parameters, limit)
        return
    # torch adds up norms only among tensors that are shared out alike.
    alike: dict[object, list[Tensor]] = defaultdict(list)
    for gradient in _summed_gradients(parameters):
        alike[getattr(gradient, "device_mesh", None), getattr(gradient, "placements", None)].append(gradient)
    if not alike:
        return
    norms = [whole(torch.nn.utils.get_total_norm(gradients)) for gradients in alike.values()]
    total = torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms]))
    factor = torch.clamp(limit / (total + 1e-6), max=1.0)
    for gradients in alike.values():
        for part in map(local_part, gradients):
            part.mul_(factor.to(part.device))


def clip_by_value(parameters: list[Tensor], limit: float) -> None:
    if not any(map(is_sharded, parameters)):
        torch.nn.utils.clip_grad_value_(parameters, limit)
        return
    for gradient in _summed_gradients(parameters):
        local_part(gradient).clamp_(-limit, limit)


def _summed_gradients(parameters: list[Tensor]) -> list[Tensor]:
    """Tensor parallelism can leave each rank with one term of a gradient, and terms cannot be clipped one by one."""
    for parameter in parameters:
        parameter.grad = without_partial_sums(parameter.grad)
    return [parameter.grad for parameter in parameters if parameter.grad is not None]
