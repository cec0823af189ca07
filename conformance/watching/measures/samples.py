"""What loaders give and models take, and the random numbers behind it."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from conformance.watching.events import START, Event, Pass, Shape, When


class Listing(NamedTuple):
    """The table in which a dataset lists its samples by their names."""

    kind: Hashable
    """Is equal for datasets that find the same sample under the same row."""
    rows: frozenset[int]
    """A hash of each."""

    def is_part_of(self, other: "Listing | None") -> bool:
        """Return whether the other has all of these rows, and more. Two views of one table may be other samples."""
        return other is not None and self.kind == other.kind and self.rows < other.rows


class Split(NamedTuple):
    """Some rows of a dataset."""

    whole: int
    """Numbers the dataset."""
    rows: int
    """A bit for each row, which is set if the row is among them."""
    is_all: bool = False
    contents: Hashable = None
    """Is equal for datasets with the same samples. `None` where that cannot be told."""
    listing: Listing | None = None
    """Only where the rows are all of the dataset's."""

    def has_rows_of(self, other: "Split") -> bool:
        """Return whether equal rows of the two are the same samples."""
        if self.whole != other.whole:
            return self.contents is not None and self.contents == other.contents
        return not (self.is_all and other.is_all)  # One dataset may be switched between its splits.


@dataclass(frozen=True, slots=True)
class SamplesGiven(Event):
    """Some of what the first pass over a loader gave. A pass that trains may be told of in several parts."""

    loader: Pass
    weights: int
    """Numbers the weights that the samples went through. A model that starts afresh gets a new number."""
    is_trained: bool
    rows: tuple[int, ...] = ()
    """Checksums of the samples, without their labels."""
    labels: tuple[int, ...] = ()
    batch_size: int = 1
    """The most samples that one of its batches had."""
    mean: float | None = None
    spread: float | None = None
    """The standard deviation. Like the mean, it is `None` unless the values are floats."""
    axes: int = 0
    is_named_held_out: bool = False
    """Whether the user's name for the loader says that it validates or tests."""
    when: When = START
    split: Split | None = None
    is_coarse: bool = False
    """Whether its floats are a few whole numbers, such as flags or categories."""
    opens_typically: bool = True
    """Whether its first batches have about the mean and the deviation of all that were measured."""
    long_rows: frozenset[int] = frozenset()
    """Those of `rows` that have so many different tokens that no other sample equals them by chance."""


@dataclass(frozen=True, slots=True)
class UnusedLoader(Event):
    """The run has ended, and never read a loader whose name says that it validates or tests."""

    when: When = START


@dataclass(frozen=True, slots=True)
class ShortLength(Event):
    """A dataset's `__len__` gives the number of the columns or keys of its tables, which have so many `rows`."""

    loader: Pass
    rows: int
    when: When = START


@dataclass(frozen=True, slots=True)
class FirstBatch(Event):
    """The first batch of a pass that torch's own sampler has shuffled."""

    loader: Pass
    rows: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class OwnDraws(Event):
    """The global generators that the training process itself has drawn from, in the first steps of a pass."""

    loader: Pass
    states: dict[str, int]
    """By their names, checksums of their states at the first batch."""


@dataclass(frozen=True, slots=True)
class Cycled(Event):
    """The pass was begun by `itertools.cycle`, which keeps its batches and gives those again."""

    loader: Pass


@dataclass(frozen=True, slots=True)
class SubsetRead(Event):
    """One of several ranks begins its first pass over a `Subset`."""

    loader: Pass
    whole: int
    """The id of the dataset that it is a part of."""
    checksum: int
    """Of its indices, in their order."""


@dataclass(frozen=True, slots=True)
class StepInput(Event):
    """What one of the first steps on several ranks gives its model: a sum of some values of each tensor."""

    sums: tuple[float, ...]
    when: When = START


@dataclass(frozen=True, slots=True)
class InputScale(Event):
    """A model has been given floats with this mean and standard deviation, near the start of a pass."""

    key: tuple[int, int, Shape]
    """The model's id, the tensor's place among those that it was given, and the shape of a sample."""
    name: str
    loader: Pass
    has_grad: bool
    mean: float
    spread: float
    when: When = START


class Draws(NamedTuple):
    """A generator that a worker has drawn from for its first batch."""

    name: str
    start: int
    """A checksum of its state before that."""
    stream: int
    """A checksum of its state after it, without the position. Generators that give the same numbers share it."""
    is_global: bool = False


@dataclass(frozen=True, slots=True)
class WorkerDraws(Event):
    """The generators that one worker has used at the start of a pass that trains."""

    loader: Pass
    worker: int
    generators: tuple[Draws, ...]


@dataclass(frozen=True, slots=True)
class SeededEachStep(Event):
    """A global generator has been given the same seed in so many `steps` in a row, and was drawn from in each."""

    generator: str
    seed: int
    steps: int
    when: When = START
    model_with_dropout: str = ""
    """The name of a model in training whose dropout draws from that generator."""
