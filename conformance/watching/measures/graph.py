"""The operations that lead to a loss."""

from dataclasses import dataclass, field
from typing import NamedTuple

from conformance.watching.events import START, Event, Shape, When

RESHAPING = ("View", "UnsafeView", "ReshapeAlias", "Reshape")
REARRANGING = (*RESHAPING, "Squeeze", "Unsqueeze")
"""The kinds of operation that keep the values and their order."""


class Span(NamedTuple):
    """The range of a tensor's values, and the mean of their sums along the axis of the classes."""

    lowest: float
    highest: float
    mean_sum: float


class AttentionSight(NamedTuple):
    """What an attention layer could see, as shares of its samples and heads."""

    first: list[float]
    """For each key, how often the first query saw it."""
    last: list[float]
    ahead: float
    """How often a query saw the key after its own, unless that was padding. NaN if they differ in number."""


@dataclass(eq=False, slots=True)
class Operation:
    """A node of a loss's graph."""

    kind: str
    """Torch's name without `Backward` and what follows, such as `LogSoftmax`."""
    shape: Shape | None = ()
    """Of its result."""
    inputs: list["Operation | None"] = field(default_factory=list, repr=False)
    """`None` for an operand that takes no gradient, or that lies deeper than the graph was read."""
    users: list["Operation"] = field(default_factory=list, repr=False)
    is_collective: bool = False
    """Whether it is an `autograd.Function` whose name says that it adds up or exchanges the ranks' shares."""
    has_probabilities: bool = False
    """Whether it made a model's result, whose values are probabilities although it is no softmax."""
    axis: int | None = None
    """Of a softmax."""
    axes: tuple[int, ...] = ()
    """Those that a sum, a mean, a transpose or a permutation was given. They may count from the end."""
    only_row: int | None = None
    """If it takes its operand apart along the first axis, and just one part is used: which."""
    is_reduced: bool = False
    """Whether a loss function takes the mean or the sum over all samples, with no weights that could mask some."""
    is_mean: bool = False
    factor: float | None = None
    """What the operand is multiplied by, if it is multiplied or divided by a plain number."""
    is_built_in: bool = False
    """Whether it divides by a number of torch's own, as the last step of `cross_entropy` with probabilities does."""
    constant_shape: Shape | None = None
    """Of the target, or of a factor that takes no gradient, with 1 for each axis that was broadcast."""
    constant: Span | None = None
    """A distance that is written by hand keeps no target, so it has the span of its differences."""
    takes_signs: bool = False
    """Whether it is the part of a margin loss that takes targets of 1 and -1."""
    matches: tuple[float, ...] = ()
    """For a negative log-likelihood: the share of its targets that are the embedded token 0, 1 and 2 places on."""
    layer: str = ""
    """The module of a parameter that it uses."""
    rows: list[list[int]] = field(default_factory=list, repr=False)
    """The first rows of an embedding's tokens, or of the targets of a negative log-likelihood."""
    table_shape: Shape = ()
    """Of all those rows."""
    has_positions: bool = False
    """Whether the targets are sequences. Otherwise each row has one."""
    ignored: int | None = None
    is_weighted: bool = False
    """Whether a loss has weights for its classes."""
    sight: AttentionSight | None = None

    @property
    def is_a_reduced_loss(self) -> bool:
        return self.shape == () and ("Loss" in self.kind or "Entropy" in self.kind)


@dataclass(frozen=True, slots=True)
class LossGraph(Event):
    """The operations that led to a loss, from the last one backwards. Only some backward passes are told of."""

    operations: tuple[Operation, ...] = ()
    when: When = START
    was_scaled: bool = False
    """Whether the last operation is a scaler's. The loss was read before it."""
    taught: float | None = None
    """If something without a graph was added to the loss: the sum of its other terms, where that is known."""
    value: float = 0.0
    """The whole loss, if `taught` is known."""
