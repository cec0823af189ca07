"""The parameters and buffers of a sharded module of which several ranks have a copy, and how they are kept equal."""

import zlib
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.shards import is_sharded, local_part
from reference_trainer._distributed.host_group import HostGroup


def copy_whole_tensors(module: nn.Module, group: HostGroup, device: torch.device) -> None:
    """Give all ranks the first one's values of whatever is not sharded, with one tensor on the device at a time."""
    tensors = [tensor for tensor in chain(module.parameters(), module.buffers()) if _is_whole(tensor)]
    forms = repr([(tensor.shape, tensor.dtype) for tensor in tensors])
    if len(set(group.meet("comparing the ranks' modules", zlib.crc32(forms.encode())))) > 1:
        raise MisconfigurationException(
            "The ranks' modules differ in the number, shapes or dtypes of their tensors. Build the same module on all."
        )
    copy_from_first(tensors, None, device)


def copy_from_first(tensors: Iterable[Tensor], process_group: Any, device: torch.device) -> None:
    """Give the group's ranks the values of its first. `None` is the group of all."""
    if dist.get_world_size(process_group) == 1:
        return
    first = 0 if process_group is None else dist.get_global_rank(process_group, 0)
    for part in map(local_part, tensors):
        sent = part.to(device).contiguous()
        dist.broadcast(sent, first, process_group)
        if sent is not part:
            part.copy_(sent)


def copied(tensors: Iterable[Tensor], peers: range) -> list[Tensor]:
    """Return those that ranks with other batches have a copy of: whole ones, and those shared out among `peers`."""
    return [tensor for tensor in tensors if _is_whole(tensor) or _is_among(tensor, peers)]


def average_gradients(parameters: list[Tensor], data_group: Any) -> None:
    """Average the parameters' gradients over the group. A rank that has no gradient for one counts as zeros."""
    pending = []
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        part = local_part(parameter.grad).div_(dist.get_world_size(data_group))
        pending.append(dist.all_reduce(part, group=data_group, async_op=True))
    for work in pending:
        work.wait()


def _is_whole(tensor: Tensor) -> bool:
    return not (is_sharded(tensor) or tensor.is_meta or nn.parameter.is_lazy(tensor))


def _is_among(tensor: Any, peers: range) -> bool:
    return is_sharded(tensor) and all(rank in peers for rank in tensor.device_mesh.mesh.flatten().tolist())
