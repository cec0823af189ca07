"""Finds its way through the graph of a loss."""

from conformance.watching.measures.graph import REARRANGING, LossGraph, Operation

SAME_VALUES = (*REARRANGING, "Clone", "ToCopy", "Alias", "T", "Transpose", "Permute")
_PICKING = ("Select", "Slice", "Index", "IndexSelect")
_SCALING = ("ToCopy", "Clone", "Mul", "Div", "Neg")


def operands(operation: Operation) -> list[Operation]:
    return [inner for inner in operation.inputs if inner is not None]


def source_of(operation: Operation, position: int = 0) -> Operation | None:
    """Return what made the values of an operand, past any operations that only rearrange them."""
    source = operation.inputs[position] if position < len(operation.inputs) else None
    while source is not None and source.kind in SAME_VALUES:
        source = source.inputs[0] if source.inputs else None
    return source


def scores_of(operation: Operation) -> Operation | None:
    """As `source_of`, and also past a choice of rows, such as of a graph's training nodes or a text's last token."""
    source = source_of(operation)
    while source is not None and source.kind in _PICKING and _keeps_the_last_axis(source):
        source = source_of(source)
    return source


def takes_probabilities(operation: Operation) -> bool:
    """Return whether the scores of an operation are a model's result whose values were seen to be probabilities."""
    source = operation.inputs[0] if operation.inputs else None
    while source is not None and not source.has_probabilities:
        is_passed_on = source.kind in SAME_VALUES or (source.kind in _PICKING and _keeps_the_last_axis(source))
        source = source.inputs[0] if is_passed_on and source.inputs else None
    return source is not None


def _keeps_the_last_axis(part: Operation) -> bool:
    wholes = [operand.shape for operand in operands(part)]
    return bool(part.shape and wholes and wholes[0] and part.shape[-1] == wholes[0][-1])


def whole_loss(graph: LossGraph) -> tuple[Operation, float | None]:
    """Return the last operation before any constant factors, and the factor with which its value was read, if known."""
    operation = graph.operations[0]
    factor: float | None = 1.0
    is_scalers = graph.was_scaled
    while operation.kind in _SCALING and operation.shape == () and len(inner := operands(operation)) == 1:
        if operation.kind == "Mul" and operation.factor is None and is_scalers:
            is_scalers = False
        elif factor is not None and not (is_scalers or operation.kind in SAME_VALUES):
            own = -1.0 if operation.kind == "Neg" else operation.factor
            factor = None if own is None else factor * own
        operation = inner[0]
    return operation, factor


def is_built_in_cross_entropy(product: Operation) -> bool:
    """Return whether this is the product of scores and float targets inside torch's `cross_entropy`."""
    operation = product
    for kind in ("Sum", "Neg", "Div"):
        if len(operation.users) != 1 or operation.users[0].kind != kind:
            return False
        operation = operation.users[0]
    return operation.is_built_in


def classes_of(loss: Operation) -> int | None:
    """Return how many classes a negative log-likelihood chooses among."""
    scores = loss.inputs[0] if loss.inputs else None
    if scores is None or not scores.shape:
        return None
    return scores.shape[min(1, len(scores.shape) - 1)]


def layer_of(operation: Operation) -> str:
    """Return the nearest module before an operation, as " after X", or an empty text."""
    waiting = [operation]
    for earlier in waiting:
        if earlier.layer:
            return f" after {earlier.layer}"
        if len(waiting) < 64:
            waiting += operands(earlier)
    return ""
