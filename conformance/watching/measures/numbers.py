"""Values that are not finite, the scaler, and clipping."""

from dataclasses import dataclass
from enum import Enum, auto

from conformance.watching.events import START, Event, Updater, When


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
