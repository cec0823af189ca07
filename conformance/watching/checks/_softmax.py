"""Follows the axis of a softmax through a loss's graph, to where its values are added up."""

from math import prod

from conformance.watching.checks._graph import operands, source_of
from conformance.watching.events import Shape
from conformance.watching.measures.graph import REARRANGING, Operation

_VALUE_BY_VALUE = ("Mul", "Neg", "Log", "ToCopy", "Clone", "Alias", "Expand", "NativeDropout")
_SCALING_AND_MASKING = ("Mul", "Div", "Add", "MaskedFill", "Where")
_FURTHEST = 24


def sums_along_other_axes(softmax: Operation) -> list[Operation]:
    """Return the sums, matrix products and losses in which a softmax ends.

    There are none if one of them adds up along the softmax's own axis, or if that axis was lost on the way.
    """
    ends = []
    ways = [] if softmax.axis is None else [(softmax, softmax.axis)]
    for operation, axis in ways:
        if len(ways) > _FURTHEST or not operation.shape:
            return []
        for user in operation.users:
            summed = _axes_summed(user, operation)
            if summed is not None and axis not in summed:
                ends.append(user)
            elif summed is None and (later := _axis_after(user, operation.shape, axis)) is not None:
                ways.append((user, later))
            else:
                return []
    return ends


def is_attention(softmax: Operation) -> bool:
    """Return whether a softmax is given the products of queries and keys."""
    scores = source_of(softmax)
    for _ in range(_FURTHEST):
        if scores is None or scores.kind not in _SCALING_AND_MASKING or not operands(scores):
            break
        scores = source_of(scores, scores.inputs.index(operands(scores)[0]))
    return scores is not None and scores.kind in ("Bmm", "Baddbmm")


def _axes_summed(user: Operation, operand: Operation) -> tuple[int, ...] | None:
    """Return `None` unless the user adds up. A sum of all values, as in a loss, favours no axis."""
    if user.kind == "Bmm":
        return (2,) if user.inputs[0] is operand else (1,)
    if user.kind in ("Sum", "Mean"):
        return tuple(axis % len(operand.shape or (1,)) for axis in user.axes)
    return () if user.is_a_reduced_loss else None


def _axis_after(user: Operation, shape: Shape, axis: int) -> int | None:
    if not user.shape:
        return None
    if user.kind in _VALUE_BY_VALUE:
        return axis + len(user.shape) - len(shape)
    named = [other % len(shape) for other in user.axes]
    if user.kind == "Permute" and axis in named:
        return named.index(axis)
    if user.kind == "Transpose" and named:
        return sum(named) - axis if axis in named else axis
    if user.kind not in REARRANGING:
        return None
    start = prod(shape[:axis])
    end = start * shape[axis]
    holders = (
        at for at in range(len(user.shape)) if prod(user.shape[:at]) <= start < end <= prod(user.shape[: at + 1])
    )
    return next(holders, None)
