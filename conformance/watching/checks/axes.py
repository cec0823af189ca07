"""Torch broadcasts, reshapes and normalizes along any axis that it is given. Sizes show when that was the wrong one."""

from math import prod

from conformance.watching.check import Check, Finding, on
from conformance.watching.checks._graph import (
    classes_of,
    is_built_in_cross_entropy,
    layer_of,
    operands,
    scores_of,
    source_of,
)
from conformance.watching.checks._ranges import DISTANCES
from conformance.watching.checks._softmax import is_attention, sums_along_other_axes
from conformance.watching.events import START, PassStart, Shape
from conformance.watching.measures.graph import RESHAPING, LossGraph, Operation
from conformance.watching.measures.intents import Intent
from conformance.watching.measures.layers import SequenceLayer

_ON_THE_WAY_TO_A_LOSS = ("Pow", "Abs", "Neg", "Add", "Minimum", "Maximum")
_ARRANGING = ("Cat", "ConstantPadNd", "Slice", "Transpose", "Permute")
_GUARDING = ("Add", "Clamp", "ClampMin")
"""These keep the operand of a logarithm above 0."""
_FEWEST_ROWS = 3
_MOST_LAYERS = 64


class Axes(Check):
    id = "outcome/axes"
    holds = "Samples, classes and positions stay on their own axes."
    needs = "a loss's graph, outside compiled code"
    fails_when = "A loss compares each prediction with every target, or its softmax runs across the samples"
    sound = (
        "Pairwise losses. A `batch_first` that does not fit is a note, as are a reshape in place of a transpose, "
        "targets for each pair of samples, and attention whose softmax is not along the keys"
    )
    harm = "Values of different samples or positions are mixed, so the model is trained on something else."
    fix = "Give predictions and targets one shape, name the right `dim` or `batch_first`, and reorder with `permute`."

    def set_up(self) -> None:
        self._layers: list[SequenceLayer] = []
        """Those that wait for a loss to show how many samples a batch has."""
        self._when = START
        self._batch_size: int | None = None

    @on(PassStart)
    def _begin_pass(self, event: PassStart) -> None:
        self._batch_size = event.loader.batch_size

    @on(SequenceLayer)
    def _sequence_layer(self, event: SequenceLayer) -> None:
        if event.batch_size is not None:
            self._judge_layer(event, event.batch_size)
        elif len(self._layers) < _MOST_LAYERS:
            self._layers.append(event)

    def _judge_layer(self, layer: SequenceLayer, samples: int) -> None:
        taken_for_batch, taken_for_sequence = layer.shape[:2] if layer.is_batch_first else layer.shape[1::-1]
        may_fit = taken_for_batch == samples or (layer.batch_size is None and taken_for_batch == 1)
        if taken_for_sequence == samples > 1 and not may_fit and not any(self.findings()):
            seen = f"{layer.name} has `batch_first={layer.is_batch_first}` and got the shape {layer.shape}"
            self.report(f"{seen}, so it runs across the batch of {samples}", layer.when, is_note=True)

    @on(LossGraph)
    def _graph(self, event: LossGraph) -> None:
        self._when = event.when
        for operation in event.operations:
            self.observed |= operation.shape is not None
            if operation.kind.startswith("NllLoss"):
                self._judge_softmax(operation)
            elif operation.kind.endswith("CtcLoss"):
                self._judge_alignment_loss(operation)
            elif operation.kind in DISTANCES:
                self._judge_distance(operation)
            elif operation.kind in ("Sub", "Mul"):
                self._judge_broadcast(operation)
                self._judge_single_row(operation)
            elif operation.kind in RESHAPING:
                self._judge_reshape(operation)
        rows = _samples_of(event)
        for operation in event.operations:
            if operation.kind in ("Softmax", "LogSoftmax") and not any(self.findings()):
                self._judge_sums(operation, self._batch_size or rows)
        while self._layers and rows is not None:
            layer = self._layers.pop(0)
            self._judge_layer(layer, rows)
        self._layers.clear()

    def _tell(self, seen: str, *, is_note: bool = False) -> None:
        self.report(seen, self._when, is_note=is_note, times=0)

    def _judge_softmax(self, loss: Operation) -> None:
        softmax = scores_of(loss)
        is_direct = softmax in loss.inputs[:1]
        if softmax is not None and softmax.kind == "Log":
            softmax = source_of(softmax)
            if softmax is not None and softmax.kind in _GUARDING and len(operands(softmax)) == 1:
                softmax = source_of(softmax)
        classes = classes_of(loss)
        if softmax is None or not softmax.shape or softmax.axis is None or not classes:
            return
        # Along either axis of a square, a contrastive loss is right.
        is_direct &= len(softmax.shape) > 1 and softmax.shape != (classes, classes)
        if softmax.shape[softmax.axis] != classes or (is_direct and softmax.axis != 1):
            # A layer may score a grid of classes, which is then flattened.
            if classes % softmax.shape[softmax.axis] or classes in softmax.shape:
                self._tell(f"the softmax runs along axis {softmax.axis}, which is not that of the {classes} classes")
            return
        flattening = softmax.inputs[0] if softmax.inputs else None
        has_classes_last = softmax.axis == len(softmax.shape) - 1
        if has_classes_last and flattening and flattening.kind in RESHAPING and (scores := operands(flattening)):
            shape = scores[0].shape or ()
            if len(shape) > 2 and classes in shape[1:-1] and shape[-1] % classes and shape[-1] > 1:
                self._tell(f"scores of shape {shape} were reshaped so that {classes} classes come last", is_note=True)

    def _judge_alignment_loss(self, loss: Operation) -> None:
        softmax = source_of(loss)
        given = loss.inputs[0] if loss.inputs else None
        if softmax is None or not softmax.shape or softmax.axis is None or given is None or not given.shape:
            return
        if softmax.shape[softmax.axis] != (classes := given.shape[-1]):
            self._tell(f"the softmax runs along axis {softmax.axis}, which is not that of the {classes} classes")

    def _judge_sums(self, softmax: Operation, samples: int | None) -> None:
        """Find weights that add up to 1 along one axis, and are used along another.

        That is meant where a softmax assigns to classes or clusters, so judge only attention and the samples' axis.
        """
        shape = softmax.shape or ()
        ends = sums_along_other_axes(softmax)
        if not ends or len(shape) < 2 or softmax.axis is None or shape[softmax.axis] == 1:
            return
        seen = f"the softmax{layer_of(softmax)} runs along axis {softmax.axis} of {shape}"
        is_over_pairs = len(shape) > 2 and (shape[-1] == shape[-2] or softmax.axis < len(shape) - 2)
        if softmax.axis == 0 and shape[0] == samples != shape[1] and prod(shape[1:]) > 1:
            self._tell(f"{seen}, which is that of the samples", is_note=True)
        elif is_over_pairs and is_attention(softmax) and all(end.kind == "Bmm" for end in ends):
            self._tell(f"{seen}, and attention adds its weights up along another", is_note=True)

    def _judge_single_row(self, product: Operation) -> None:
        """Find a loss that takes a batch for one sample.

        Given one score and one float for each sample, `cross_entropy` takes the samples for classes.
        """
        softmax = product.inputs[0] if product.inputs else None
        if (
            softmax is None
            or softmax.kind != "LogSoftmax"
            or product.constant is None
            or not is_built_in_cross_entropy(product)
        ):
            return
        samples = self._batch_size
        if samples and samples > 1 and softmax.shape == (samples,) and abs(product.constant.mean_sum - 1) > 1 / 2:
            seen = f"a cross-entropy has one score for each sample, so it runs across the {samples} samples"
            self.keep(Finding(seen, self._when).excused_by(self.name_for(Intent.RANKING)), times=0)

    def _judge_distance(self, loss: Operation) -> None:
        expansion = next(iter(operands(loss)), None)
        if expansion is None or expansion.kind != "Expand" or not operands(expansion):
            return
        if operands(expansion)[0].kind == "Unsqueeze" and not (loss.is_reduced or _leads_to_a_mean(loss)):
            return  # A table of costs, from which a match is chosen or which is weighted.
        shapes = operands(expansion)[0].shape, loss.constant_shape
        if _is_outer(expansion.shape, *shapes):
            self._tell(f"{loss.kind} compared each prediction with every target, as one has an extra axis of size 1")
        elif _is_against_a_square(expansion.shape, *shapes):
            seen = f"{loss.kind} compared predictions of the shape {shapes[0]} with targets of the shape {shapes[1]}"
            self._tell(f"{seen}, as if a column had been added to a row", is_note=True)

    def _judge_broadcast(self, operation: Operation) -> None:
        inner = [_before_expansion(operand) for operand in operands(operation)]
        if not operation.shape or not inner or not _leads_to_a_mean(operation):
            return
        was_expanded = operands(operation)[0].kind == "Expand"
        is_meant = len(inner) > 1 and any(operand.kind == "Unsqueeze" for operand in inner)
        shapes = [operand.shape for operand in inner]
        if operation.kind == "Mul" and len(shapes) == 1:
            shapes.append(operation.constant_shape)
        elif (
            len(shapes) == 1 and shapes[0]
        ):  # A difference does not keep its constant, which must have the other shape.
            has_extra_axis = len(shapes[0]) == len(operation.shape)
            shapes.append(operation.shape[1:] if has_extra_axis else (operation.shape[0], 1, *operation.shape[2:]))
            is_meant = inner[0].kind == "Unsqueeze" and not was_expanded
        if len(shapes) == 2 and not is_meant and _is_outer(operation.shape, *shapes):
            seen = "the loss combines each sample's value with every other sample's, as one has an extra axis of size 1"
            self._tell(seen, is_note=True)

    def _judge_reshape(self, reshape: Operation) -> None:
        earlier = operands(reshape)
        before = earlier[0].shape if earlier else None
        after = reshape.shape
        if not before or not after or not _swaps_axes(before, after):
            return
        # Relative attention shifts its rows in this way, and code that has just moved the axes knows their order.
        maker = operands(earlier[0])[0] if earlier[0].kind == "Clone" and operands(earlier[0]) else earlier[0]
        is_meant = maker.kind in _ARRANGING or any(user.kind == "Slice" for user in reshape.users)
        if not is_meant and not _splits_heads(before, after, reshape) and not any(self.findings()):
            self._tell(f"a reshape from {before} to {after}{layer_of(reshape)} mixes two axes", is_note=True)


def _splits_heads(before: Shape, after: Shape, reshape: Operation) -> bool:
    """Return whether a reshape moves heads into the batch, as `nn.MultiheadAttention` does.

    That looks like a swap of two axes if a head is as wide as the batch is long.
    """
    is_transposed = any(user.kind == "Transpose" and user.axes == (0, 1) for user in reshape.users)
    return is_transposed and len(before) == len(after) == 3 and before[0] == after[0] and not before[2] % after[2]


def _samples_of(graph: LossGraph) -> int | None:
    """Return how many rows the first loss function is given."""
    losses = (operation for operation in graph.operations if "Loss" in operation.kind or "Entropy" in operation.kind)
    shapes = [operand.shape for loss in losses for operand in operands(loss)[:1]]
    return shapes[0][0] if shapes and shapes[0] and len(shapes[0]) <= 2 else None


def _before_expansion(operation: Operation) -> Operation:
    return operands(operation)[0] if operation.kind == "Expand" and operands(operation) else operation


def _is_outer(result: Shape | None, first: Shape | None, second: Shape | None) -> bool:
    """Return whether a column and a row, each with one entry for each sample, were broadcast to a square."""
    if not result or first is None or second is None or len(result) < 2 or not result[0] == result[1] >= _FEWEST_ROWS:
        return False
    column = (result[0], 1, *result[2:])
    rows = (result[1:], (1, *result[1:]))
    return (first == column and second in rows) or (second == column and first == rows[0])


def _is_against_a_square(result: Shape | None, predictions: Shape | None, targets: Shape | None) -> bool:
    """Return whether there is one prediction for each sample, and a target for each pair of samples."""
    if not result or len(result) != 2 or not result[0] == result[1] >= _FEWEST_ROWS:
        return False
    return targets == result and predictions in (result[:1], (result[0], 1))


def _leads_to_a_mean(operation: Operation) -> bool:
    """Return whether all its values go straight into one number."""
    for _ in range(4):
        if len(operation.users) != 1:
            return False
        operation = operation.users[0]
        if operation.kind not in _ON_THE_WAY_TO_A_LOSS:
            break
    return operation.kind in ("Mean", "Sum") and operation.shape == ()


def _swaps_axes(before: Shape, after: Shape) -> bool:
    """Return whether a reshape gives the shape that a transpose would."""
    sizes_before = [size for size in before if size > 1]
    sizes_after = [size for size in after if size > 1]
    if sizes_before != sizes_after and sorted(sizes_before) == sorted(sizes_after):
        return len(sizes_before) > 2 and len(before) == len(after)
    whole, split = sorted((before, after), key=len)
    if len(whole) != 3 or len(split) != 4 or 1 in split[1:]:
        return False
    # From (batch, position, feature) to (batch, head, position, feature of the head), or back.
    return whole[:2] == (split[0], split[2]) and split[1] != split[2] != split[3]
