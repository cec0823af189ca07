"""How single layers have run."""

from dataclasses import dataclass
from typing import NamedTuple

from conformance.watching.events import START, Event, Shape, When


@dataclass(frozen=True, slots=True)
class SequenceLayer(Event):
    """An attention or recurrent layer has run on an input with three axes."""

    name: str
    is_batch_first: bool
    shape: Shape
    batch_size: int | None = None
    """That of the loader in use."""
    when: When = START


@dataclass(frozen=True, slots=True)
class DropoutInEval(Event):
    """A model in eval mode has dropped values at random, in code that never asks for the mode."""

    name: str
    when: When = START


class Variety(NamedTuple):
    """Whether a model's or an activation's results differed between samples that reached it unlike."""

    module: int
    name: str
    is_constant: bool
    is_model: bool
    when: When = START


@dataclass(frozen=True, slots=True)
class Varieties(Event):
    """The calls that were measured in one training step."""

    calls: tuple[Variety, ...]
