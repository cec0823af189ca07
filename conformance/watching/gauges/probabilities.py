"""Tells by their values whether a model's results are probabilities, where the graph does not show it.

That is so if the softmax is inside compiled code, is written by hand, or is averaged with others.
"""

from typing import Any

import torch

from conformance.watching.runtime.context import Context
from conformance.watching.runtime.nodes import Node, kind_of, nodes_of, number_of
from conformance.watching.runtime.tensors import readable, tensors_in
from conformance.watching.runtime.values import unseen

_MOST_RESULTS = 8
_FEWEST_ROWS = 2
_ROUNDING = {torch.float16: 4e-3, torch.bfloat16: 2e-2, torch.float32: 1e-4, torch.float64: 1e-4}
"""How far from 1 a sum may be."""


class ProbabilityGauge:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._verdicts: dict[int, torch.Tensor] = {}
        """By the number of the node that made a result: 1 for probabilities, and else 0."""
        self._looks_left = _MOST_RESULTS

    def note_result(self, result: Any) -> None:
        """Look at what an outermost module has returned, if it is one of the run's first results with a graph."""
        if not self._looks_left or not self._context.sampling.may_copy():
            return
        tensors = tensors_in(result)
        nodes = nodes_of(tensors)
        # One node of compiled code makes all of its results, so it could not tell which of several a loss takes.
        if len(tensors) != 1 or not nodes or kind_of(nodes[0]) == "Softmax":
            return
        self._looks_left -= 1
        with unseen():
            values = readable(tensors[0])
            if values is not None and values.dtype in _ROUNDING and _has_rows(values):
                self._verdicts[number_of(nodes[0])] = _are_probabilities(values).float()

    def take(self, nodes: list[Node]) -> dict[Node, torch.Tensor]:
        """Return the verdicts on these nodes' results, and forget all."""
        verdicts = self._verdicts
        self._verdicts = {}
        if not verdicts:
            return {}
        numbers = {node: number_of(node) for node in nodes}
        return {node: verdicts[number] for node, number in numbers.items() if number in verdicts}


def _has_rows(values: torch.Tensor) -> bool:
    return values.dim() > 1 and values.numel() > 0 and len(values) >= _FEWEST_ROWS


def _are_probabilities(values: torch.Tensor) -> torch.Tensor:
    """Return whether the values are uneven shares that add up to 1, along the second axis or along the last."""
    lowest, highest = torch.aminmax(values)
    errors = [(values.sum(axis).float() - 1).abs().amax() for axis in {1, values.dim() - 1}]
    return (lowest >= 0) & (lowest < highest) & (torch.stack(errors).amin() < _ROUNDING[values.dtype])
