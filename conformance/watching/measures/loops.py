"""What the source of a loop over a loader says of its totals."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from conformance.watching.events import Event, Pass


class Start(Enum):
    """When a total starts anew."""

    ONCE = auto()
    EACH_PASS = auto()
    EACH_BATCH = auto()


class Term(Enum):
    """What each batch adds to a total."""

    LOSS = auto()
    LOSS_TIMES_SIZE = auto()
    COUNT = auto()
    OTHER = auto()


class Divisor(Enum):
    BATCHES = auto()
    SAMPLES = auto()
    LAST_INDEX = auto()
    ANOTHER_SET = auto()
    OTHER = auto()


class Total(NamedTuple):
    """A variable that a loop over a loader fills, and of which a later `line` takes the mean."""

    name: str
    start: Start
    term: Term
    function: str
    """The text of the function that gives the loss in its term."""
    divisor: Divisor
    divided_by: str
    line: int


class Window(NamedTuple):
    """A total that a `line` divides at every so many batches. The `period` and the divisor are texts."""

    name: str
    period: str
    divided_by: str
    is_reset: bool
    is_comparable: bool
    """Whether it adds up a loss, and the period counts batches."""
    line: int


@dataclass(frozen=True, slots=True)
class LoopRead(Event):
    """The source of the `for` statement that has begun a pass."""

    file: str
    totals: tuple[Total, ...]
    leftovers: tuple[tuple[str, int], ...]
    """The variables that it takes from an earlier loop's last batch, each with a line."""
    loss_function: str
    """The text of the function from whose very result it starts a backward pass."""
    loader: Pass
    scorer: str = ""
    """The text of the model whose very result goes to that function."""
    thresholds: tuple[tuple[str, int], ...] = ()
    """The texts of the functions whose very results it compares with one half, each with a line."""
    windows: tuple[Window, ...] = ()
    may_skip: bool = False
    """Whether it chooses the batches that it uses."""
