"""Sums tensors up where they are. Nothing here waits for a device, and no override or mode of the user's sees it."""

import ctypes
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from conformance.watching.runtime.torch_private import norms_of_all, without_dispatch_modes, without_overrides

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
"""By the size of an element."""
_HOST_TYPES = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}
_NARROW = (torch.float16, torch.bfloat16)
MEASURABLE = frozenset({*_NARROW, torch.float32, torch.float64, torch.complex64, torch.complex128})


@contextmanager
def unseen() -> Iterator[None]:
    """Compute without a graph, and out of sight of the user's modes."""
    with without_overrides(), without_dispatch_modes(), torch.no_grad():
        yield


def number_on_host(tensor: object) -> float | None:
    """Return the value of a plain float scalar in the host's memory, or `None` for anything else."""
    if type(tensor) is not Tensor or has_torch_function_unary(tensor) or not tensor.is_cpu:
        return None
    reader = _HOST_TYPES.get(tensor.dtype)
    try:
        if reader is None or tensor.numel() != 1 or tensor.is_neg() or not (address := tensor.data_ptr()):
            return None
    except RuntimeError:  # It has no memory of its own.
        return None
    return reader.from_address(address).value


def bytes_on_host(tensor: torch.Tensor) -> bytes:
    """Return the contents of a tensor in the host's memory. Call it in `unseen`."""
    assert tensor.is_cpu
    dense = tensor.contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.numel() * dense.element_size())


def numbers_on_host(tensor: torch.Tensor) -> list[float]:
    """Return the values of a tensor in the host's memory. Call it in `unseen`."""
    return list(memoryview(bytes_on_host(tensor.double())).cast("d"))


def by_kind(tensors: Sequence[torch.Tensor]) -> list[list[int]]:
    """Return the tensors' positions, in groups of one device and one dtype."""
    groups = defaultdict(list)
    for position, tensor in enumerate(tensors):
        groups[tensor.device, tensor.dtype].append(position)
    return list(groups.values())


def norms(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Return the norm of each of these tensors of one kind. Call it in `unseen`."""
    if tensors[0].dtype in _NARROW:
        return torch.stack(norms_of_all(tensors, 2, dtype=torch.float32))
    return torch.stack(norms_of_all(tensors, 2))


def checksums(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Return sums of the bits of these tensors of one kind, which the least change shows in. Call it in `unseen`."""
    if tensors[0].is_complex():
        return norms(tensors)
    integer = _INTEGERS[tensors[0].element_size()]
    sums = torch.stack([tensor.detach().view(integer).sum(dtype=integer) for tensor in tensors])
    return sums.int()  # A float can hold the lower 32 bits exactly.
