"""Measures the whole numbers in a loss's graph, and what its attention could see. Call it in `values.unseen`."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from math import prod
from typing import NamedTuple

import torch

from conformance.watching.measures.graph import AttentionSight, Operation
from conformance.watching.runtime.nodes import Node, saved, setting
from conformance.watching.runtime.torch_private import SAVED

_MOST_VALUES = 8192
_FEWEST_ROWS = 4
_MOST_TABLES = 6
_MOST_ATTENTIONS = 12
_FAINTEST = 1e-20
"""A weight of attention below this one has been masked."""
_MASKED = -50
"""So has a score to which less than this was added."""
_TO_SCORES = ("LogSoftmax", "View", "UnsafeView", "Reshape", "ReshapeAlias", "Clone", "ToCopy")
_TO_VALUES = ("Mul", "NativeDropout", "Expand", "View", "UnsafeView", "ReshapeAlias", "Clone", "ToCopy", "MaskedFill")


class Figure(NamedTuple):
    """Values on their device, and what enters them in an operation once they have reached the host."""

    values: torch.Tensor
    enter: Callable[[list[float]], None]


def measure_sequences(operations: dict[Node, Operation]) -> list[Figure]:
    tokens = list(islice(_tokens(operations), _MOST_TABLES))
    figures = [*tokens, *islice(_targets(operations), _MOST_TABLES)]
    if tokens:
        figures += islice(_attentions(operations), _MOST_ATTENTIONS)
    return figures


def _tokens(operations: dict[Node, Operation]) -> Iterator[Figure]:
    for node, operation in operations.items():
        indices = saved(node, "indices") if operation.kind == "Embedding" else None
        if indices is not None and indices.dim() == 2 and indices.numel():
            yield _rows(operation, indices)


def _targets(operations: dict[Node, Operation]) -> Iterator[Figure]:
    for node, operation in operations.items():
        targets = saved(node, "target") if operation.kind.startswith("NllLoss") else None
        if targets is None or not targets.dim() or not targets.numel():
            continue
        operation.ignored = setting(node, "ignore_index")
        is_image = targets.dim() == 3 and targets.shape[1] > 1
        rows = _sequences_of(operation, len(targets)) if targets.dim() == 1 else len(targets)
        operation.has_positions = rows != targets.numel() and not is_image
        if not is_image:
            yield _rows(operation, targets.reshape(rows, -1))


def _sequences_of(loss: Operation, targets: int) -> int:
    """Return how many rows the scores had before they were flattened."""
    scores = loss.inputs[0] if loss.inputs else None
    while scores is not None and scores.shape:
        if len(scores.shape) == 3 and prod(scores.shape[:2]) == targets:
            return scores.shape[0]
        scores = scores.inputs[0] if scores.inputs and scores.kind in _TO_SCORES else None
    return targets


def _rows(operation: Operation, table: torch.Tensor) -> Figure:
    width = table.shape[1]
    operation.table_shape = tuple(table.shape)

    def enter(values: list[float]) -> None:
        numbers = list(map(int, values))
        operation.rows = [numbers[start : start + width] for start in range(0, len(numbers), width)]

    return Figure(table[: max(_FEWEST_ROWS, _MOST_VALUES // width)].flatten()[: 16 * _MOST_VALUES].clone(), enter)


def _attentions(operations: dict[Node, Operation]) -> Iterator[Figure]:
    for node, operation in operations.items():
        figures = None
        if operation.kind.startswith("ScaledDotProduct"):
            figures = _of_fused_attention(node)
        elif operation.kind in ("Softmax", "SafeSoftmax") and _weighs_values(operation):
            figures = _of_softmax(node)
        if figures is not None:
            yield Figure(figures, partial(_enter_sight, operation))


def _weighs_values(softmax: Operation) -> bool:
    users = softmax.users
    while len(users) == 1 and users[0].kind in _TO_VALUES:
        users = users[0].users
    return any(user.kind == "Bmm" for user in users)


def _of_softmax(node: Node) -> torch.Tensor | None:
    weights = saved(node, "result")
    if weights is None or weights.dim() < 3 or not weights.numel():
        return None
    if setting(node, "dim") not in (-1, weights.dim() - 1):
        return None
    return _sight_of(weights, _FAINTEST, *weights.shape[-2:], is_causal=False)


def _of_fused_attention(node: Node) -> torch.Tensor | None:
    queries = saved(node, "query")
    keys = saved(node, "key")
    if queries is None or keys is None or not queries.numel() or not keys.numel():
        return None
    bias = saved(node, "attn_mask")
    if bias is None:
        bias = saved(node, "attn_bias")
    if bias is None:
        bias = torch.zeros((), device=keys.device)
    is_causal = getattr(node, SAVED + "is_causal", None) is True
    return _sight_of(bias, _MASKED, queries.shape[-2], keys.shape[-2], is_causal=is_causal)


def _sight_of(table: torch.Tensor, floor: float, queries: int, keys: int, *, is_causal: bool) -> torch.Tensor:
    """Return the fields of a `AttentionSight` in a row. `table` is above `floor` where a query sees a key."""
    table = table.expand(*table.shape[:-2] or (1,), queries, keys)
    first = (table[..., 0, :] > floor).reshape(-1, keys).float().mean(0)
    last = (table[..., -1, :] > floor).reshape(-1, keys).float().mean(0)
    visible = torch.maximum(first, last)[1:].mean()
    ahead = ((table.diagonal(1, -2, -1) > floor).float().mean() / visible).reshape(1)
    if is_causal:
        first[1:] = 0
        ahead.zero_()
    if queries != keys:
        ahead.fill_(torch.nan)
    return torch.cat([first, last, ahead])


def _enter_sight(operation: Operation, values: list[float]) -> None:
    keys = len(values) // 2
    operation.sight = AttentionSight(values[:keys], values[keys:-1], values[-1])
