"""Works out how much of a loss was added to it without a graph. Call it in `values.unseen`.

An addition keeps neither operand. So the terms that have a graph are computed again, from what they have saved.
"""

from collections.abc import Callable

import torch

from conformance.watching.measures.graph import REARRANGING
from conformance.watching.runtime.nodes import LEAF, Node, inputs_of, is_torchs, kind_of, result_shape, saved, setting
from conformance.watching.runtime.static import class_name
from conformance.watching.runtime.tensors import readable
from conformance.watching.runtime.torch_private import SAVED

_MOST_NODES = 32
_POWER_OF_A_NUMBER = "PowBackward0"
_EXACT = (torch.float32, torch.float64)
_LOSSES = {
    "NllLoss": (torch.ops.aten.nll_loss, ("weight",), ("reduction", "ignore_index")),
    "NllLoss2D": (torch.ops.aten.nll_loss2d, ("weight",), ("reduction", "ignore_index")),
    "MseLoss": (torch.ops.aten.mse_loss, (), ("reduction",)),
    "BinaryCrossEntropy": (torch.ops.aten.binary_cross_entropy, ("weight",), ("reduction",)),
    "BinaryCrossEntropyWithLogits": (
        torch.ops.aten.binary_cross_entropy_with_logits,
        ("weight", "pos_weight"),
        ("reduction",),
    ),
}
"""By the kind of node: its function, with the tensors and the numbers that follow the input and the target."""
_KEEP_THEIR_RESULT = ("Relu", "Sigmoid", "Tanh", "Exp", "Sqrt")
_OF_THEIR_INPUT: dict[str, tuple[Callable[..., torch.Tensor], tuple[str, ...]]] = {
    "Abs": (torch.abs, ()),
    "Log": (torch.log, ()),
    "Softplus": (torch.ops.aten.softplus, ("beta", "threshold")),
}


class _Unknown(Exception):
    """A term cannot be computed again."""


def sum_of_taught_terms(root: Node) -> torch.Tensor | None:
    """Return the loss without the operands that have no graph, if it has such operands and the rest is known."""
    terms: list[tuple[Node | None, list[torch.Tensor | float]]] = []
    try:
        _collect(root, [], terms)
        if all(node is not None for node, _ in terms):
            return None
        values = [_scaled(_value_of(node), factors) for node, factors in terms if node is not None]
    except (_Unknown, RuntimeError):  # Autocast refuses some of these functions.
        return None
    return sum(values[1:], values[0]) if values else None


def _collect(
    node: Node | None, factors: list[torch.Tensor | float], terms: list[tuple[Node | None, list[torch.Tensor | float]]]
) -> None:
    """List the terms of a sum, each with its factors."""
    if len(terms) + len(factors) > _MOST_NODES or (node is not None and not is_torchs(node)):
        raise _Unknown
    kind = "" if node is None or result_shape(node) != () else kind_of(node)
    inputs = inputs_of(node) if kind else []
    if kind in ("Add", "Sub") and len(inputs) == 2 and len(terms) < _MOST_NODES:
        sign = 1.0 if kind == "Add" else -1.0
        _collect(inputs[0], factors, terms)
        _collect(inputs[1], [*factors, sign * getattr(node, SAVED + "alpha")], terms)
    elif kind == "Neg":
        _collect(inputs[0], [*factors, -1.0], terms)
    elif kind == "Mul" and len(inputs) == 2 and inputs[0] is None:
        _collect(inputs[1], [*factors, _saved(node, "self")], terms)
    elif kind in ("Mul", "Div") and len(inputs) == 2 and inputs[1] is None:
        other = _saved(node, "other")
        _collect(inputs[0], [*factors, other if kind == "Mul" else other.double().reciprocal()], terms)
    elif kind == LEAF and node is not None and type(node.variable) is torch.Tensor:
        terms.append((None, factors))  # It was wrapped anew with `requires_grad=True`, which leads to no parameter.
    else:
        terms.append((node, factors))


def _scaled(value: torch.Tensor, factors: list[torch.Tensor | float]) -> torch.Tensor:
    for factor in factors:
        value = value * factor
    return value


def _value_of(node: Node) -> torch.Tensor:
    kind = kind_of(node)
    inner = next(iter(inputs_of(node)), None)
    if result_shape(node) != ():
        raise _Unknown
    if kind in _LOSSES:
        function, tensors, numbers = _LOSSES[kind]
        scores = _exact(node)
        options = [*(saved(node, name) for name in tensors), *(setting(node, name) for name in numbers)]
        value: torch.Tensor = function(scores, _saved(node, "target"), *options)
        return value
    if kind in ("Mean", "Sum"):
        values = _values_of(inner)
        return values.mean() if kind == "Mean" else values.sum()
    raise _Unknown


def _values_of(node: Node | None) -> torch.Tensor:
    """Return an operation's result, in any shape, if that can be had from what the operation itself has kept."""
    while node is not None and is_torchs(node) and kind_of(node) in REARRANGING:
        node = inputs_of(node)[0]
    if node is None or not is_torchs(node):
        raise _Unknown
    kind = kind_of(node)
    if kind in _KEEP_THEIR_RESULT:
        return _exact(node, "result")
    if kind in _OF_THEIR_INPUT:
        function, numbers = _OF_THEIR_INPUT[kind]
        return function(_exact(node), *(getattr(node, SAVED + name) for name in numbers))
    # Other powers keep a tensor under that name, and reading it would run the user's hook.
    if class_name(node) == _POWER_OF_A_NUMBER:
        return _exact(node).pow(getattr(node, SAVED + "exponent"))
    if kind == "Addmm" and (bias := inputs_of(node)[0]) is not None and kind_of(bias) == LEAF:
        return _last_layer(node, bias)
    raise _Unknown


def _last_layer(node: Node, bias: Node) -> torch.Tensor:
    """Return the result of a linear layer with one output, as a critic ends in."""
    weight = _exact(node, "mat2")
    offset = readable(bias.variable)
    if offset is None or weight.shape[1] != 1:
        raise _Unknown
    factors = {name: getattr(node, SAVED + name) for name in ("alpha", "beta")}
    return torch.addmm(offset.detach(), _exact(node, "mat1"), weight, **factors)


def _exact(node: Node, name: str = "self") -> torch.Tensor:
    """Return what an operation has kept, unless rounding would hide a small term."""
    values = _saved(node, name)
    if values.dtype not in _EXACT:
        raise _Unknown
    return values


def _saved(node: Node, name: str) -> torch.Tensor:
    tensor = saved(node, name)
    if tensor is None:
        raise _Unknown
    return tensor
