"""What metrics hold, and the figures that callbacks and schedulers go by."""

from dataclasses import dataclass
from typing import NamedTuple

from conformance.watching.events import START, Event, Pass, When


class MetricFeed(NamedTuple):
    """A pass whose batches a metric holds."""

    loader: Pass
    is_trained: bool
    updates: int
    """How many the run had made."""
    is_by_batch: bool = True
    """False if the metric was updated after the pass, with what may have come from anywhere."""
    was_computed: bool = False
    """Whether an earlier value of the metric had it too."""
    optimizers: int = 0
    """How many had taken a step. Where this differs, the passes may be of different models."""
    is_counted: bool = True
    """False if only some batches update the metric. Its count then cannot prove that it was not reset."""
    was_shown: bool = False
    """Whether the metric was computed in the middle of this pass, as for a progress bar."""


@dataclass(frozen=True, slots=True)
class MetricComputed(Event):
    """The program has asked for the value of a torchmetrics object. `when` has the line that made it."""

    name: str
    module: str
    """Of its class."""
    feeds: tuple[MetricFeed, ...]
    is_after_pass: bool = True
    """Whether the latest of these has given all its `batches`, and the metric was not computed on the way."""
    batches: int = 0
    samples: int | None = None
    """How many it holds, if it was updated only once."""
    has_only_decisions: bool = False
    """Whether it ranks scores, and all are 0 or 1."""
    when: When = START


@dataclass(frozen=True, slots=True)
class MetricEmptied(Event):
    """A torchmetrics object has been computed, reset, and computed again before any further batch."""

    name: str
    when: When = START


@dataclass(frozen=True, slots=True)
class MetricByBatch(Event):
    """The run has ended. This metric has given a value for each batch of an evaluation, and never one for all."""

    name: str
    is_micro: bool = False
    when: When = START


@dataclass(frozen=True, slots=True)
class ListKept(Event):
    """A list of a trainer's model, which a hook reads at the end of an epoch, gains a pass's batches and keeps them."""

    name: str
    when: When = START


@dataclass(frozen=True, slots=True)
class Monitor(Event):
    """A trainer's callback or settings will go by this logged figure."""

    owner: str
    figure: str
    wants_more: bool
    when: When = START


@dataclass(frozen=True, slots=True)
class PlateauStep(Event):
    """A `ReduceLROnPlateau` has been given a value. Only a run's first few hundred are told of."""

    scheduler: int
    figure: str
    """The text of the argument, or the name that a trainer has it under."""
    value: float
    wants_more: bool
    patience: float
    rate: float
    """Before this step."""
    updates: int
    when: When = START
    is_logged: bool = False
    """Whether `figure` is a trainer's name for it."""
