"""Describes the graph of a loss as plain data."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from conformance.watching.events import Event
from conformance.watching.gauges.ledger import ParameterLedger
from conformance.watching.gauges.probabilities import ProbabilityGauge
from conformance.watching.gauges.sequences import measure_sequences
from conformance.watching.gauges.sources import turns_gradients_off
from conformance.watching.gauges.terms import sum_of_taught_terms
from conformance.watching.measures.graph import LossGraph, Operation, Span
from conformance.watching.measures.parameters import Use
from conformance.watching.runtime.courier import Courier
from conformance.watching.runtime.nodes import (
    LEAF,
    Node,
    inputs_of,
    is_torchs,
    kind_of,
    nodes_of,
    result_shape,
    saved,
    setting,
    walk,
)
from conformance.watching.runtime.static import class_name, is_a
from conformance.watching.runtime.tensors import readable
from conformance.watching.runtime.torch_private import SAVED
from conformance.watching.runtime.values import numbers_on_host, unseen

_COLLECTIVE = re.compile(r"(?i:all_?(reduce|to_?all)|parallel)|^Dist[A-Z]")
_COMPILED = "CompiledFunctionBackward"
_SOFTMAXES = ("Softmax", "LogSoftmax")
_WITH_TARGETS = ("MseLoss", "SmoothL1Loss", "HuberLoss", "BinaryCrossEntropyWithLogits", "SoftMarginLoss")
_HINGES = ("ClampMin", "Clamp", "Relu")
_MOST_MEASURED = 4
"""Targets or factors whose values are summed up, in one graph."""
_OF_PLAIN_NUMBERS = (torch.int64, torch.float64)
_NO_REDUCTION = 0
_MEAN = 1
_OFFSETS = 3
_FEWEST_TOKENS = 6


class GraphReader:
    def __init__(
        self, ledger: ParameterLedger, courier: Courier, probabilities: ProbabilityGauge, emit: Callable[[Event], None]
    ) -> None:
        self._probabilities = probabilities
        self._ledger = ledger
        self._courier = courier
        self._emit = emit
        self._has_read_compiled = False
        self.has_muted_term = False
        """Whether the latest graph had a loss with a weight of 0."""

    def send(self, roots: Any, limit: int, blank: LossGraph) -> None:
        """Emit the graph's `limit` last operations, once the values of their targets have reached the host."""
        operations = {node: _describe(node) for node in walk(nodes_of(roots), limit)}
        if not operations:
            return
        self._link(operations)
        _enter_rows(operations)
        with unseen():
            spans = _measure_constants(operations)
            shares = _measure_tokens(operations)
            sequences = measure_sequences(operations)
            sums = [] if blank.was_scaled else _measure_terms(roots)
        verdicts = {operations[node]: one for node, one in self._probabilities.take(list(operations)).items()}
        self.has_muted_term = any(
            operation.factor == 0 and any(map(_is_a_reduced_loss, operation.inputs))
            for operation in operations.values()
        )
        graph = replace(blank, operations=tuple(operations.values()))
        entering = [figure.enter for figure in sequences]

        def deliver(values: list[list[float]]) -> None:
            arrived = iter(values)
            for operation in verdicts:
                operation.has_probabilities = any(next(arrived))
            for operation in spans:
                operation.constant = Span(*next(arrived))
            for operation in shares:
                operation.matches = tuple(next(arrived))
            for enter in entering:
                enter(next(arrived))
            rest = [number for (number,) in arrived]
            self._emit(replace(graph, taught=rest[0], value=rest[1]) if rest else graph)
            for operation in graph.operations:
                operation.users.clear()  # Without circles, the garbage collector has nothing to do.

        tensors = [*verdicts.values(), *spans.values(), *shares.values()]
        tensors += [*(figure.values for figure in sequences), *sums]
        self._courier.send(tensors, deliver)

    def _link(self, operations: dict[Node, Operation]) -> None:
        for node, operation in operations.items():
            operation.inputs = [operations.get(inner) for inner in inputs_of(node)]
            for inner in filter(None, operation.inputs):
                inner.users.append(operation)
            if operation.kind == LEAF:
                operation.layer = self._ledger.module_of(node.variable)
            elif class_name(node) == _COMPILED and not self._has_read_compiled:
                self._enter_compiled(node)
        self._has_read_compiled = True

    def _enter_compiled(self, node: Node) -> None:
        """Enter in the accounts which parameters compiled code has used.

        Compiled code takes each parameter that it uses. One that then gets no gradient at all is cut off.
        """
        leaves = [inner.variable for inner in inputs_of(node) if inner is not None and kind_of(inner) == LEAF]
        entries = [entry for leaf in leaves if (entry := self._ledger.entry_of(leaf)) is not None]
        may_be_meant = any(turns_gradients_off(owner.model()) for owner in {entry.owner for entry in entries})
        for entry in entries:
            entry.account.is_compiled = True
            if entry.account.use is Use.NOT_RUN and not may_be_meant:
                entry.account.use = Use.CUT_OFF


def _enter_rows(operations: dict[Node, Operation]) -> None:
    used: defaultdict[Node, set[int]] = defaultdict(set)
    for node, operation in operations.items():
        source = operation.inputs[0] if operation.kind == "Select" else None
        if source is not None and source.shape and source.shape[0] and setting(node, "dim") == 0:
            operation.only_row = (setting(node, "index") or 0) % source.shape[0]
        for inner, result in node.next_functions:
            if inner in operations and operations[inner].kind == "Unbind" and setting(inner, "dim") == 0:
                used[inner].add(result)
    for node, results in used.items():
        if len(results) == 1:
            operations[node].only_row = results.pop()


def _measure_terms(roots: Any) -> list[torch.Tensor]:
    """Return a loss's terms with a graph and the whole of it, or nothing if they are the same."""
    loss = readable(roots[0]) if len(roots) == 1 and is_a(roots[0], torch.Tensor) else None
    taught = None if loss is None else sum_of_taught_terms(nodes_of(roots)[0])
    return [] if loss is None or taught is None else [taught, loss.clone()]


def _measure_constants(operations: dict[Node, Operation]) -> dict[Operation, torch.Tensor]:
    """Enter the shapes of targets and factors, and return the spans of the first targets."""
    spans: dict[Operation, torch.Tensor] = {}
    for node, operation in operations.items():
        operation.takes_signs = _takes_signs(operation)
        constant = _constant_of(node, operation)
        if constant is None:
            continue
        sizes = zip(constant.shape, constant.stride(), strict=True)
        operation.constant_shape = tuple(size if stride else 1 for size, stride in sizes)
        is_a_number = constant.is_cpu and constant.dtype in _OF_PLAIN_NUMBERS and not constant.dim()
        if is_a_number and operation.kind in ("Mul", "Div"):
            (number,) = numbers_on_host(constant)
            operation.factor = 1 / number if number and operation.kind == "Div" else number
        if len(spans) >= _MOST_MEASURED or not constant.numel():
            continue
        if _is_a_target(operation) and constant.is_floating_point():
            spans[operation] = _span_of(constant)
        elif (
            operation.takes_signs or _spreads_a_loss(operation) or _divides_a_sum(operation)
        ) and not constant.is_complex():
            spans[operation] = _span_of(constant.float())
    return spans


def _measure_tokens(operations: dict[Node, Operation]) -> dict[Operation, torch.Tensor]:
    embeddings = (node for node, operation in operations.items() if operation.kind == "Embedding")
    tokens = [indices for node in embeddings if (indices := saved(node, "indices")) is not None]
    losses = [node for node, operation in operations.items() if operation.kind.startswith("NllLoss")]
    return {
        operations[node]: found for node in losses[:_MOST_MEASURED] if (found := _matches(node, tokens)) is not None
    }


def _describe(node: Node) -> Operation:
    if not is_torchs(node):
        return Operation("Function", None, is_collective=_COLLECTIVE.search(class_name(node)) is not None)
    operation = Operation(kind_of(node), result_shape(node))
    if operation.kind in _SOFTMAXES and operation.shape and (axis := setting(node, "dim")) is not None:
        operation.axis = axis % len(operation.shape)
    elif "Loss" in operation.kind or "Entropy" in operation.kind:
        may_mask = operation.kind in _WITH_TARGETS and saved(node, "weight") is not None
        operation.is_reduced = setting(node, "reduction") != _NO_REDUCTION and not may_mask
        operation.is_mean = setting(node, "reduction") == _MEAN
        operation.is_weighted = any(saved(node, name) is not None for name in ("weight", "pos_weight"))
    elif operation.kind == "Div":
        operation.is_built_in = class_name(node) == "DivBackward1"
    elif operation.kind in ("Sum", "Mean", "Transpose", "Permute"):
        operation.axes = _axes_of(node)
    return operation


def _axes_of(node: Node) -> tuple[int, ...]:
    named = [getattr(node, SAVED + name, None) for name in ("dim0", "dim1")]
    axes = getattr(node, SAVED + "dim", None) or getattr(node, SAVED + "dims", None) or named
    # Torch gives a negative one without its sign.
    return tuple(axis - 2**64 if axis >= 2**63 else axis for axis in axes if type(axis) is int)


def _constant_of(node: Node, operation: Operation) -> torch.Tensor | None:
    if operation.kind == "BinaryCrossEntropy":
        return saved(node, "target")
    if operation.kind in _WITH_TARGETS:
        is_swapped = inputs_of(node)[0] is None and operation.kind != "BinaryCrossEntropyWithLogits"
        return saved(node, "self" if is_swapped else "target")
    if operation.kind in ("Mul", "Div") and len(inputs := inputs_of(node)) == 2 and None in inputs:
        return saved(node, "self" if inputs[0] is None else "other")
    if _is_a_distance_by_hand(operation):
        return saved(node, "self")
    if operation.kind == "Add" and operation.takes_signs:
        first, second = (saved(branch, "condition") for branch in inputs_of(node))
        return None if first is None or second is None else first != second
    return None


def _is_a_distance_by_hand(operation: Operation) -> bool:
    if operation.kind not in ("Abs", "Pow") or not _is_added_up(operation) or not operation.inputs:
        return False
    difference = operation.inputs[0]
    return difference is not None and difference.kind == "Sub" and None in difference.inputs


def _is_added_up(operation: Operation) -> bool:
    return any(user.kind in ("Sum", "Mean") and user.shape == () for user in operation.users)


def _takes_signs(operation: Operation) -> bool:
    """Know torch's margin losses by their graphs: a hinge of a product, or a choice between a hinge and a distance."""
    if operation.kind == "Mul" and None in operation.inputs:
        margins = [user for user in operation.users if sum(inner is not None for inner in user.inputs) == 1]
        hinges = [user for margin in margins if margin.kind in ("Add", "Rsub") for user in margin.users]
        return any(hinge.kind in _HINGES and _is_added_up(hinge) for hinge in hinges)
    if operation.kind == "Add" and _is_added_up(operation):
        choices = [branch for branch in operation.inputs if branch is not None and branch.kind == "Where"]
        chosen = [inner for choice in choices for inner in choice.inputs if inner is not None]
        return len(choices) == 2 and any(inner.kind == "ClampMin" for inner in chosen)
    return operation.kind == "SoftMarginLoss" and operation.is_reduced


def _is_a_target(operation: Operation) -> bool:
    """Return whether the operation's constant is what a loss compares with, and no mask or factor inside the model."""
    if operation.kind == "Mul":
        has_whole_shape = bool(operation.shape) and operation.constant_shape == operation.shape
        return has_whole_shape and any(user.kind in ("Sum", "Sub") for user in operation.users)
    return operation.kind in (*_WITH_TARGETS, "BinaryCrossEntropy", "Abs", "Pow")


def _spreads_a_loss(operation: Operation) -> bool:
    """Return whether the operation multiplies a loss that is one number by several weights."""
    return operation.kind == "Mul" and bool(operation.shape) and any(map(_is_a_reduced_loss, operation.inputs))


def _divides_a_sum(operation: Operation) -> bool:
    """Return whether the operation divides a summed loss by a tensor, such as a count of tokens."""
    loss = operation.inputs[0] if operation.kind == "Div" and operation.factor is None else None
    return loss is not None and loss.is_a_reduced_loss and not loss.is_mean


def _is_a_reduced_loss(operation: Operation | None) -> bool:
    return operation is not None and operation.is_a_reduced_loss


def _span_of(constant: torch.Tensor) -> torch.Tensor:
    classes = constant.shape[-1] if constant.dim() else 1
    lowest, highest = torch.aminmax(constant)
    mean_sum = constant.mean(dtype=torch.float64 if constant.dtype is torch.float64 else torch.float32) * classes
    return torch.stack([lowest.float(), highest.float(), mean_sum.float()])


def _matches(loss: Node, embedded: list[torch.Tensor]) -> torch.Tensor | None:
    """Return, for each offset, the highest share of the targets that are an embedded token so many places on."""
    targets = saved(loss, "target")
    if targets is None:
        return None
    shares = []
    for tokens in embedded[:_MOST_MEASURED]:
        if tokens.dim() != 2 or tokens.device != targets.device or not len(tokens) or targets.numel() % len(tokens):
            continue
        rows = targets.reshape(len(tokens), -1)
        length = tokens.shape[1] - _OFFSETS + 1
        if length >= _FEWEST_TOKENS and length <= rows.shape[1] <= tokens.shape[1]:
            rows = rows[:, :length]
            counted = (rows != setting(loss, "ignore_index")) & (tokens[:, :length] != tokens[:, 1 : length + 1])
            hits = [(counted & (rows == tokens[:, offset : offset + length])).sum() for offset in range(_OFFSETS)]
            shares.append(torch.stack(hits) / counted.sum().clamp(min=_FEWEST_TOKENS))
    return torch.stack(shares).amax(0) if shares else None
