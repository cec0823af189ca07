"""What the program has set or computed to no effect."""

from dataclasses import dataclass

from conformance.watching.events import START, Event, Pass, Updater, When


@dataclass(frozen=True, slots=True)
class UnreadSetting(Event):
    """An optimizer has a `value` where it does not read it. Its groups have others, `in_use`, under the key `meant`."""

    updater: Updater
    table: int
    """Tells its groups apart."""
    where: str
    meant: str
    value: float
    in_use: tuple[float, ...]
    when: When = START


@dataclass(frozen=True, slots=True)
class FreezeMissed(Event):
    """These modules or parameters have a `flag` such as `requires_grad` turned off, and learn all the same."""

    names: tuple[str, ...]
    flag: str
    when: When = START


@dataclass(frozen=True, slots=True)
class TrainNeverCalled(Event):
    """A model's own `train` would freeze a part of it. Nothing has called that, and all of the model learns."""

    name: str
    when: When = START


@dataclass(frozen=True, slots=True)
class ModeUndone(Event):
    """A frozen part on which the program had called `eval()` runs in training mode. `when` has that call's line."""

    name: str
    when: When = START


@dataclass(frozen=True, slots=True)
class NoisyTeacher(Event):
    """A model that the program names a teacher runs in training mode. A later event replaces this one."""

    name: str
    is_fixed: bool
    """Whether its weights are as they were when it was first seen."""
    when: When = START


@dataclass(frozen=True, slots=True)
class PresetLayers(Event):
    """The source gives values of its own to the weights of variables or attributes with these names."""

    names: frozenset[str]


@dataclass(frozen=True, slots=True)
class ResultDropped(Event):
    """A statement in the code that trains calls this function, which changes no tensor, and drops the result."""

    function: str
    when: When = START


@dataclass(frozen=True, slots=True)
class GeneratorSpent(Event):
    """A loop in the code that trains runs over this variable, a generator of parameters that has been used before."""

    name: str
    when: When = START


@dataclass(frozen=True, slots=True)
class IteratorSpent(Event):
    """A loop inside another draws from this variable. It is an iterator over a loader, and is made only once."""

    name: str
    loader: Pass
    when: When = START


@dataclass(frozen=True, slots=True)
class PlainTensors(Event):
    """Modules hold these tensors, which are no parameters. Their gradients pile up, and no optimizer has them."""

    names: tuple[str, ...]
    when: When = START
