"""Takes apart a batch of PyTorch Geometric, which joins its graphs into one. Call it in `values.unseen`."""

from itertools import pairwise
from typing import Any
from zlib import crc32

import torch

from conformance.watching.gauges.batches import MOST_ROWS, BatchParts
from conformance.watching.runtime.static import attributes_of, is_a
from conformance.watching.runtime.tensors import readable
from conformance.watching.runtime.values import bytes_on_host, numbers_on_host

_MOST_FIELDS = 32
_MOST_VALUES = 2**20


def graphs_apart(batch: object) -> BatchParts | None:
    """Return a checksum for the inputs of each graph, and the labels. `None` if it is no such batch."""
    store = attributes_of(attributes_of(batch).get("_store"))
    fields = _by_name(store.get("_mapping"))
    bounds = _by_name(store.get("_slice_dict"))
    offsets = _by_name(store.get("_inc_dict"))
    starts = _on_host(fields.get("ptr"))
    if starts is None or not 1 < starts.numel() <= MOST_ROWS or len(bounds) > _MOST_FIELDS:
        return None
    graphs = starts.numel() - 1
    labels = _on_host(fields.get("y"))
    if labels is not None and labels.numel() != graphs:
        labels = None
    names = [name for name in sorted(bounds) if is_a(fields.get(name), torch.Tensor)]
    sums = [0] * graphs
    for name in names:
        if name == "y" and labels is not None:
            continue
        pieces = _pieces(name, _on_host(fields[name]), _on_host(bounds[name]), _on_host(offsets.get(name)))
        if len(pieces) != graphs:
            return None
        sums = list(map(crc32, pieces, sums))
    inputs = torch.tensor(sums, device="cpu")
    return BatchParts(inputs, labels, [inputs]) if any(sums) else None


def _by_name(table: Any) -> dict[str, Any]:
    return {name: value for name, value in dict.items(table) if type(name) is str} if is_a(table, dict) else {}


def _on_host(value: Any) -> torch.Tensor | None:
    tensor = readable(value) if is_a(value, torch.Tensor) else None
    is_fit = tensor is not None and tensor.is_cpu and tensor.dim() and tensor.numel() <= _MOST_VALUES
    return tensor if is_fit else None


def _pieces(
    name: str, values: torch.Tensor | None, bounds: torch.Tensor | None, offsets: torch.Tensor | None
) -> list[memoryview]:
    """Return each graph's part of a field, as it was before the nodes were numbered through the whole batch."""
    if values is None or bounds is None or bounds.dim() != 1:
        return []
    if "index" in name or name == "face":  # Those are joined along their last axis.
        values = values.movedim(-1, 0)
    cuts = list(map(int, numbers_on_host(bounds)))
    if cuts[-1] != len(values):
        return []
    rows = values.detach().reshape(len(values), -1)
    if offsets is not None and any(numbers_on_host(offsets)):
        if offsets.shape not in ((len(cuts) - 1,), (len(cuts) - 1, rows.shape[1], 1)):
            return []
        rows = rows - offsets.reshape(len(offsets), -1).repeat_interleave(bounds.diff(), dim=0)
    contents = memoryview(bytes_on_host(rows))
    width = len(contents) // len(rows)
    return [contents[start * width : end * width] for start, end in pairwise(cuts)]
