"""The figures that a program reports, and those that the watcher has worked out for itself."""

from dataclasses import dataclass, field
from enum import Enum, auto
from math import exp
from typing import NamedTuple

from conformance.watching.events import START, Event, Pass, When

_LARGEST_EXPONENT = 700


class Quantity(Enum):
    LOSS = auto()
    ACCURACY = auto()
    TOP_5 = auto()
    PAIRS = auto()
    """How many of its batch's labels a prediction is equal to, on average. A comparison that broadcasts counts that."""


@dataclass(slots=True)
class Sums:
    """One quantity, added up over batches in each of the usual ways."""

    quantity: Quantity
    is_mean: bool = True
    """Whether the program got each batch's mean, and not its sum or its terms."""
    batches: int = 0
    samples: int = 0
    terms: float = 0
    """A sample may have many, such as its tokens or its pixels."""
    of_means: float = 0.0
    of_samples: float = 0.0
    """Of each batch's mean times its samples."""
    of_terms: float = 0.0
    of_exponentials: float = 0.0
    first_samples: int = 0
    last_samples: int = 0
    last: float = 0.0

    def add(self, mean: float, samples: int, terms: float) -> None:
        self.batches += 1
        self.samples += samples
        self.terms += terms
        self.of_means += mean
        self.of_samples += mean * samples
        self.of_terms += mean * terms
        self.of_exponentials += exponential(mean)
        self.first_samples = self.first_samples or samples
        self.last_samples = samples
        self.last = mean

    @property
    def mean(self) -> float:
        return self.of_samples / self.samples


@dataclass(frozen=True, slots=True, eq=False)
class Stretch(Event):
    """A pass over a loader is over, or a run of losses without one. It has no `sums` unless it was measured whole."""

    loader: Pass | None
    is_trained: bool
    batches: int
    updates: int
    """How many the run had made by its end."""
    sums: list[Sums] = field(default_factory=list)
    """Each is of one loss or model, and has each batch once."""


class Figure(NamedTuple):
    """A number that a program has reported."""

    name: str
    value: float
    error: float = 0.0
    """How far rounding may have moved it."""
    is_percent: bool = False
    """Whether it has that sign."""


@dataclass(frozen=True, slots=True)
class Reported(Event):
    """The program has printed a line, or logged a row, with these figures."""

    figures: tuple[Figure, ...]
    when: When = START
    is_amid_pass: bool = False
    optimizers: int = 0
    """How many had taken a step. Where this differs, the figures may be of different models."""


def exponential(value: float) -> float:
    """As `math.exp`, but it never overflows."""
    return exp(min(value, _LARGEST_EXPONENT))
