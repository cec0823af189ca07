"""Compares a loss's targets with the values that it is defined for, and that the predictions can take."""

from conformance.watching.checks._bounds import bounds_of
from conformance.watching.checks._graph import operands, source_of
from conformance.watching.measures.graph import Operation

DISTANCES = ("MseLoss", "SmoothL1Loss", "HuberLoss")
_FAR = 0.3
"""Of the predictions' range. Resizing and noise take targets a little out of theirs."""
_FURTHEST = 4


def unreachable_targets(loss: Operation) -> str:
    """Return a finding's text if a distance has targets far from all that its predictions can be."""
    span = loss.constant
    given = next(iter(operands(loss)), None)
    if span is None or given is None:
        return ""
    if loss.kind in DISTANCES and loss.is_reduced and (bounds := bounds_of(given)) is not None:
        slack = _FAR * min(bounds.width, max(1.0, abs(span.highest)))
        is_out = span.lowest < bounds.lowest - slack or span.highest > bounds.highest + slack
    elif loss.kind in ("Abs", "Pow") and (bounds := bounds_of(next(iter(operands(given)), None))) is not None:
        is_out = max(-span.lowest, span.highest) > (1 + _FAR) * bounds.width  # The span is that of the differences.
    else:
        return ""
    seen = f"the predictions come from {bounds.maker}, and some targets are far outside its range"
    return f"{seen} of {bounds.lowest:g} to {bounds.highest:g}" if is_out else ""


def lacks_signs(operation: Operation) -> bool:
    """Return whether a loss that is defined for targets of 1 and -1 has targets of 0."""
    span = operation.constant
    if span is None or not operation.takes_signs:
        return False
    if operation.kind == "Add":  # Its constant is 0 for each target that is neither.
        return span.lowest == 0
    return (span.lowest, span.highest) in ((0, 1), (-1, 0))


def is_overlap(product: Operation, scores: Operation) -> bool:
    """Return whether the sum of this product is divided by a sum of the scores themselves, as in a Dice loss."""
    quotients = [later for later in _followers(product) if later.kind == "Div"]
    for quotient in quotients:
        parts = list(filter(None, quotient.inputs[1:]))
        for part in parts:
            if part.kind == "Sum" and source_of(part) is scores:
                return True
            if part.kind in ("Add", "Sub", "Clamp", "ClampMin") and len(parts) < 2 * _FURTHEST:
                parts += operands(part)
    return False


def _followers(operation: Operation) -> list[Operation]:
    """Return the operations in the next few steps after this one."""
    found: list[Operation] = []
    latest = [operation]
    for _ in range(_FURTHEST):
        latest = [user for earlier in latest for user in earlier.users][:_FURTHEST]
        found += latest
    return found
