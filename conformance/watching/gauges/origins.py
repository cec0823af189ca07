"""Finds where values that are not finite first show, from what a graph has saved for its backward pass."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch

from conformance.watching.events import When
from conformance.watching.gauges.ledger import ParameterLedger
from conformance.watching.measures.numbers import Origin, OriginKind
from conformance.watching.runtime.nodes import (
    LEAF,
    Node,
    inputs_of,
    is_torchs,
    kind_of,
    nodes_of,
    saved,
    saved_names,
    walk,
)
from conformance.watching.runtime.static import is_a
from conformance.watching.runtime.tensors import readable
from conformance.watching.runtime.torch_private import order_of
from conformance.watching.runtime.values import unseen

_MOST_NODES = 20_000
_NEAR = 24
"""How many nodes before the first bad value are searched for the operation that made it."""
_RISKY = {
    *("Log", "Log2", "Log10", "Log1P", "Logit", "Xlogy", "Exp", "Pow", "Sqrt", "Rsqrt", "Div", "Reciprocal"),
    *("Acos", "Asin", "Atanh", "Atan2", "Std", "Var", "Norm", "LinalgVectorNorm"),
}
"""Operations that can make such a value, or such a gradient, of finite ones."""
_RISKY_IF_ALL_IS_MASKED = {"Softmax", "LogSoftmax", "NllLoss", "NllLoss2D"}
_DOMAINS: dict[str, tuple[str, Callable[[torch.Tensor], torch.Tensor]]] = {
    **dict.fromkeys(("Log", "Log2", "Log10"), ("self", lambda values: values <= 0)),
    **dict.fromkeys(("Acos", "Asin"), ("self", lambda values: values.abs() > 1)),
    "Atanh": ("self", lambda values: values.abs() >= 1),
    "Log1P": ("self", lambda values: values <= -1),
    "Div": ("other", lambda values: values == 0),
}
"""For operations that keep an operand and not their result: its name, and where it makes that result bad."""


def find_origin(roots: Any, ledger: ParameterLedger, when: When) -> Origin | None:
    """Return `None` if the loss is finite after all. This waits for the device."""
    with unseen():
        losses = [readable(root) for root in roots if is_a(root, torch.Tensor)]
        if all(loss is None or _is_finite(loss) for loss in losses):
            return None
        last = nodes_of(roots)
        nodes = walk(last, _MOST_NODES)
        if (what := _bad_weights(nodes, ledger)) is not None:
            return Origin(OriginKind.WEIGHTS, what, when)
        for node in sorted(nodes, key=order_of):
            for name in saved_names(node):
                tensor = saved(node, name)
                if tensor is not None and _is_bad(tensor, name):
                    return _origin_at(node, name, tensor, ledger, when)
        return Origin(OriginKind.OPERATION, _operation_before(last, ledger), when)


def _is_finite(tensor: torch.Tensor) -> bool:
    return not tensor.is_floating_point() or bool(tensor.isfinite().all())


def _is_bad(tensor: torch.Tensor, name: str) -> bool:
    """Return False for a mask, and for scores that one has set to minus infinity."""
    if _is_finite(tensor) or "mask" in name or "bias" in name:
        return False
    is_data = not tensor.requires_grad and not name.startswith("result") and name not in ("logsumexp", "output")
    return is_data or not _is_finite(tensor.nan_to_num(nan=torch.nan, posinf=torch.inf, neginf=0.0))


def _bad_weights(nodes: list[Node], ledger: ParameterLedger) -> str | None:
    """Name the bad parameter that is nearest to the loss. A bad gradient has come from between the two."""
    for position, node in enumerate(nodes):
        values = readable(node.variable) if kind_of(node) == LEAF else None
        entry = None if values is None else ledger.entry_of(node.variable)
        if values is None or _is_finite(values):
            continue
        is_a_mask = not (entry and entry.account.was_finite) and not values.isnan().sum()
        if is_a_mask or (entry is None and not is_a(node.variable, torch.nn.Parameter)):
            continue
        name = "a parameter" if entry is None else entry.account.name
        after = {kind_of(later) for later in nodes[:position]} & _RISKY
        return f"{name}, which is followed by {_listed(after)}" if after else name
    return None


def _origin_at(node: Node, name: str, tensor: torch.Tensor, ledger: ParameterLedger, when: When) -> Origin:
    is_result = name.startswith("result") or name == "output"
    if is_result or tensor.requires_grad:
        starts = [node] if is_result else [inner for inner in inputs_of(node) if inner is not None]
        return Origin(OriginKind.OPERATION, _operation_before(starts, ledger), when)
    if name == "target":
        what = f"the target of {kind_of(node)}"
    else:
        what = f"the input of {_layer_near([node], ledger, limit=4) or kind_of(node)}"
    if tensor.dim():
        rows = (~tensor.isfinite()).reshape(len(tensor), -1).sum(1).nonzero()
        what = f"row {int(rows[0])} of {what}" if len(rows) < len(tensor) else f"all rows of {what}"
    return Origin(OriginKind.DATA, what, when)


def _operation_before(starts: list[Node], ledger: ParameterLedger) -> str:
    """Name the first operation that was given what it is not defined for, or else the nearest that may have been."""
    proven = filter(_is_outside_its_domain, sorted(walk(starts, _MOST_NODES), key=order_of))
    likely = (node for node in walk(starts, _NEAR) if kind_of(node) in _RISKY | _RISKY_IF_ALL_IS_MASKED)
    culprit = next(chain(proven, likely), None)
    layer = _layer_near(starts if culprit is None else [culprit], ledger, limit=8 * _NEAR)
    what = "an operation" if culprit is None else f"the operation {kind_of(culprit)}"
    return f"{what} after {layer}" if layer else what


def _is_outside_its_domain(node: Node) -> bool:
    if kind_of(node) not in _DOMAINS or not is_torchs(node):
        return False
    name, is_outside = _DOMAINS[kind_of(node)]
    operand = saved(node, name)
    return operand is not None and operand.is_floating_point() and bool(is_outside(operand).any())


def _layer_near(starts: list[Node], ledger: ParameterLedger, *, limit: int) -> str:
    names = (ledger.module_of(node.variable) for node in walk(starts, limit) if kind_of(node) == LEAF)
    return next(filter(None, names), "")


def _listed(kinds: set[str]) -> str:
    return " and ".join(sorted(kinds)[:3])
