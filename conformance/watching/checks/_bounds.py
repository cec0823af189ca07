"""Works out from a loss's graph between which values an operation's result has to lie."""

from math import inf
from typing import NamedTuple

from conformance.watching.checks._graph import SAME_VALUES, source_of
from conformance.watching.measures.graph import Operation

_DEEPEST = 10
_WITHIN_THEIR_OPERANDS = (
    *SAME_VALUES,
    *("Select", "Slice", "Index", "IndexSelect", "Gather", "Expand", "Mean", "Stack", "Cat"),
    *("UpsampleNearest2D", "UpsampleBilinear2D", "UpsampleTrilinear3D", "AvgPool2D", "AdaptiveAvgPool2D"),
)


class Bounds(NamedTuple):
    lowest: float
    highest: float
    maker: str
    """What has set them, such as "a sigmoid"."""

    @property
    def width(self) -> float:
        return self.highest - self.lowest


_PROBABILITIES = Bounds(0, 1, "a softmax")
_BY_KIND = {
    "Softmax": _PROBABILITIES,
    "Sigmoid": Bounds(0, 1, "a sigmoid"),
    "Tanh": Bounds(-1, 1, "a tanh"),
    "Relu": Bounds(0, inf, "a ReLU"),
}


def bounds_of(operation: Operation | None, depth: int = _DEEPEST) -> Bounds | None:
    """Return `None` if the values can be of any size, or if that is not known."""
    if operation is None or not depth:
        return None
    if operation.kind in _BY_KIND:
        return _BY_KIND[operation.kind]
    if _is_a_softmax_by_hand(operation):
        return _PROBABILITIES
    if _is_a_cosine(operation) or _is_a_unit(operation):
        return Bounds(-1, 1, "a normalization without a temperature")
    if operation.factor is not None:
        inner = bounds_of(operation.inputs[0] if operation.inputs else None, depth - 1)
        if inner is None or operation.factor <= 0:
            return None
        return Bounds(inner.lowest * operation.factor, inner.highest * operation.factor, inner.maker)
    is_a_sum = operation.kind == "Add" and len(operation.inputs) == 2
    if not is_a_sum and operation.kind not in _WITHIN_THEIR_OPERANDS:
        return None
    parts = []
    for operand in operation.inputs:
        if (part := bounds_of(operand, depth - 1)) is None:
            return None
        parts.append(part)
    if not parts:
        return None
    lows, highs, makers = zip(*parts, strict=True)
    if is_a_sum:
        return Bounds(sum(lows), sum(highs), makers[0])
    return Bounds(min(lows), max(highs), makers[0])


def _is_a_softmax_by_hand(operation: Operation) -> bool:
    first = source_of(operation)
    if operation.kind == "Exp":
        return first is not None and first.kind == "LogSoftmax"
    if operation.kind != "Div" or first is None or first.kind != "Exp":
        return False
    total = source_of(operation, 1)
    summed = None if total is None or total.kind != "Sum" else source_of(total)
    return summed is not None and summed.kind == "Exp"


def _is_a_cosine(operation: Operation) -> bool:
    product = source_of(operation) if operation.kind == "Sum" else operation
    kinds = ("Mul",) if operation.kind == "Sum" else ("Mm", "Bmm")
    return product is not None and product.kind in kinds and all(_is_a_unit(source_of(product, at)) for at in (0, 1))


def _is_a_unit(operation: Operation | None) -> bool:
    """Return whether this divides vectors by their lengths."""
    divisor = None if operation is None or operation.kind != "Div" else source_of(operation, 1)
    while divisor is not None and divisor.kind in ("Expand", "ClampMin", "Clamp"):
        divisor = source_of(divisor)
    return divisor is not None and divisor.kind in ("LinalgVectorNorm", "Norm")
