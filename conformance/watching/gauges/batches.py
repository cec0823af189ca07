"""Takes a batch in the host's memory apart into its samples. Call these functions in `values.unseen`."""

from typing import Any, NamedTuple
from zlib import crc32

import torch

from conformance.watching.runtime.tensors import readable, tensors_in
from conformance.watching.runtime.values import bytes_on_host, numbers_on_host

MOST_ROWS = 4096
_VALUES_OF_A_ROW = 4096
_MOST_FEATURES = 4
_SMALLEST_VOCABULARY = 32
_FEWEST_TOKENS = 8
_TOKENS_OF_A_ROW = 256


class BatchParts(NamedTuple):
    inputs: torch.Tensor
    """Its largest tensor."""
    labels: torch.Tensor | None
    features: list[torch.Tensor]
    """All its tensors, except the last that has one value for each sample: a label or an index."""


def taken_apart(batch: Any, batch_size: int | None) -> BatchParts | None:
    tensors = [values for tensor in tensors_in(batch) if (values := readable(tensor)) is not None]
    tensors = [tensor for tensor in tensors if tensor.is_cpu and tensor.dim() and not tensor.is_complex()]
    inputs = max(tensors, key=torch.Tensor.numel, default=None)
    if inputs is None or not inputs.numel() or len(inputs) > (batch_size or len(inputs)):
        return None
    others = [tensor for tensor in tensors if tensor is not inputs and len(tensor) == len(inputs) and tensor.numel()]
    singles = [tensor for tensor in others if tensor.numel() == len(inputs)]
    features = [inputs, *(tensor for tensor in others if not singles or tensor is not singles[-1])]
    return BatchParts(inputs, min(singles, key=torch.Tensor.is_floating_point, default=None), features[:_MOST_FEATURES])


def some_columns(inputs: torch.Tensor) -> torch.Tensor:
    rows = inputs.detach().reshape(len(inputs), -1)
    return rows[:, :: rows.shape[1] // _VALUES_OF_A_ROW | 1].contiguous()


def row_checksums(batch: BatchParts) -> list[int]:
    sums = [0] * min(MOST_ROWS, len(batch.inputs))
    for tensor in batch.features:
        contents = memoryview(bytes_on_host(some_columns(tensor[: len(sums)])))
        width = len(contents) // len(sums)
        sums = [crc32(contents[row * width : (row + 1) * width], so_far) for row, so_far in enumerate(sums)]
    return sums


def are_long(batch: BatchParts) -> list[bool]:
    """Return for each sample whether it has many different tokens, out of more than a few flags or categories."""
    if batch.inputs.is_floating_point():
        return []
    for tensor in batch.features:
        if tensor.dtype in (torch.int32, torch.int64) and tensor.dim() > 1:
            rows = some_columns(tensor[:MOST_ROWS])
            tokens = rows[:, :: rows.shape[1] // _TOKENS_OF_A_ROW | 1].sort().values
            if numbers_on_host(tokens[:, -1].max())[0] >= _SMALLEST_VOCABULARY:
                changes = (tokens[:, 1:] != tokens[:, :-1]).sum(1)
                return [count + 1 >= _FEWEST_TOKENS for count in numbers_on_host(changes)]
    return []
