"""Tells whether a loss is divided for accumulation twice: by the loop, and by the trainer or the library under it."""

from math import isclose, prod
from typing import NamedTuple

from conformance.watching.events import When
from conformance.watching.measures.graph import LossGraph, Operation

_WITHOUT_EFFECT = ("ToCopy", "Clone")
_SEVERAL_BATCHES = 1.5


class Division(NamedTuple):
    """A loss function's result, and the numbers that it is then divided by, the last one first."""

    divisors: list[float]
    is_a_mean: bool
    is_a_likelihood: bool
    targets: int
    """How many a likelihood was given."""
    when: When

    def is_twice_by(self, window: int) -> bool:
        """Return whether the loss is averaged twice over so many batches."""
        times = sum(isclose(divisor, window) for divisor in self.divisors)
        if self.is_a_mean:
            return times > 1 and (window > 2 or self.is_a_likelihood)  # Half of a squared error is usual.
        if not times or len(self.divisors) < 2:
            return False
        # The sum is first divided by the number of targets in all the batches of the update.
        return _SEVERAL_BATCHES * self.targets < self.divisors[-1] < (window + 0.5) * self.targets


def division_of(graph: LossGraph) -> Division | None:
    """Return how a loss ends, unless more than division has happened to the result of its function."""
    operation: Operation | None = graph.operations[0]
    divisors = []
    while operation is not None and not operation.is_a_reduced_loss:
        is_the_scale = graph.was_scaled and operation is graph.operations[0]
        if operation.kind == "Div" and operation.factor:
            divisors.append(1 / operation.factor)
        elif operation.kind == "Div" and operation.constant is not None:
            divisors.append(operation.constant.highest)
        elif not (is_the_scale or operation.kind in _WITHOUT_EFFECT or operation.factor == 1):
            return None
        operation = next(filter(None, operation.inputs), None)
    if operation is None:
        return None
    is_a_likelihood = operation.kind.startswith("NllLoss")
    targets = prod(operation.table_shape) if operation.table_shape else 0
    return Division(divisors, operation.is_mean, is_a_likelihood, targets, graph.when)
