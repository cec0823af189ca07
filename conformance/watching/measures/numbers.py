"""Values that are not finite, the scaler, and clipping."""

from dataclasses import dataclass
from enum import Enum, auto

from conformance.watching.events import START, Event, Updater, When

MEASURING = 1000
"""A clipping limit from this one up only serves to read the norm."""


@dataclass(frozen=True, slots=True)
class LossNotFinite(Event):
    """A backward pass started from such a loss."""

    value: float
    when: When = START


class OriginKind(Enum):
    WEIGHTS = auto()
    DATA = auto()
    OPERATION = auto()


@dataclass(frozen=True, slots=True)
class Origin(Event):
    """Where the values that are not finite first show, in the graph of such a loss."""

    cause: OriginKind
    what: str
    """A phrase that names the parameter, the row of data or the operation."""
    when: When = START


@dataclass(frozen=True, slots=True)
class Guarded(Event):
    """A function of the code that trains tests whether values are finite."""

    when: When = START


@dataclass(frozen=True, slots=True)
class ScaleUpdate(Event):
    """A gradient scaler has ended a step with this scale. It lowers the scale whenever it skips an update."""

    scaler: int
    scale: float
    when: When = START


@dataclass(frozen=True, slots=True)
class ScaledUpdate(Event):
    """An optimizer has stepped on the gradients of a scaled loss, and the scaler had no part in that."""

    updater: Updater
    when: When = START


@dataclass(frozen=True, slots=True)
class Clip(Event):
    """Gradients were clipped to a `limit`. After the first calls, only some are told of."""

    limit: float
    norm: float | None = None
    """Before clipping. `None` where single values are clipped."""
    scale: float = 1.0
    """The factor that a scaler had put on the gradients, and took off afterwards."""
    has_new_gradients: bool = True
    """Whether a backward pass has run since the last update."""
    when: When = START


@dataclass(frozen=True, slots=True)
class ClipOfOthers(Event):
    """Clipping that comes before this optimizer's steps leaves its gradients alone. It does reach another's."""

    updater: Updater
    when: When = START


@dataclass(frozen=True, slots=True)
class ClampMissed(Event):
    """The program's own loop that clamps gradients has changed none of those that the early updates took."""

    has_reached_the_first: bool
    when: When = START


@dataclass(frozen=True, slots=True)
class ClampScaled(Event):
    """The program has such a loop, and leaves a scaler's factor on the gradients until the step."""

    when: When = START
