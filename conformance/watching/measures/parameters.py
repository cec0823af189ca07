"""What becomes of each parameter, and at which rates."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from conformance.watching.events import START, Event, Updater, When


class Fate(StrEnum):
    """What has become of a parameter."""

    TRAINED = "trained"
    FROZEN = "frozen"
    UNUSED = "unused"
    STUCK = "stuck"


class Use(Enum):
    """How the module of a parameter without gradients has run."""

    NOT_RUN = auto()
    WITHOUT_GRAD = auto()
    AS_A_HEAD = auto()
    """Its result was handed out, and the loss did not take it."""
    CUT_OFF = auto()
    """Its result was detached or dropped on the way."""


@dataclass(eq=False, slots=True)
class Account:
    """One parameter, over all the looks that were taken at it. Its gauge keeps it up to date."""

    name: str
    size: int = 1
    dtype: str = "float32"
    is_in_a_model: bool = True
    is_meant_to_learn: bool = False
    """It takes gradients, an updater has it, and it is not in a group that alone has a rate of 0."""
    gradients: int = 0
    """How many looks found a gradient that was not zero."""
    zero_gradients: int = 0
    had_only_zeros: bool = False
    """Whether the optimizer's own state shows that all its gradients so far were zero."""
    has_moved: bool = False
    use: Use = Use.NOT_RUN
    used_at: str = ""
    is_compiled: bool = False
    """Whether compiled code has used it. That gives zeros, and not nothing, to a head that the loss leaves alone."""
    was_finite: bool = False
    broken_at: When | None = None
    """Where it was first found not to be finite. `None` again if it has been restored."""
    is_nan: bool = False

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0] or self.name

    @property
    def fate(self) -> Fate:
        if self.broken_at is not None and self.was_finite:
            return Fate.STUCK
        if self.has_moved and not self.had_only_zeros:
            return Fate.TRAINED
        if not self.is_meant_to_learn:
            return Fate.FROZEN
        if self.gradients or self.zero_gradients or self.use is Use.CUT_OFF:
            return Fate.STUCK
        return Fate.FROZEN if self.use is Use.WITHOUT_GRAD else Fate.UNUSED


@dataclass(frozen=True, slots=True)
class Census(Event):
    """All of an updater's parameters were looked at, after so many of its `updates`."""

    updater: Updater
    updates: int
    accounts: tuple[Account, ...]
    when: When = START
    is_torchs: bool = True
    """Whether it is one of torch's own optimizers, which keep no copy of the weights and leave gradients alone."""
    statistics: tuple[Account, ...] = ()
    """The running variances of the normalizations among the parameters' modules."""
    norms: tuple[float | None, ...] = ()
    """Of the parameters, in the order of their accounts."""


@dataclass(frozen=True, slots=True)
class Rate(Event):
    """The learning rate with which an optimizer made its update number `updates`: the highest of its groups'."""

    updater: Updater
    updates: int
    rate: float
    when: When = START


@dataclass(frozen=True, slots=True)
class Windows(Event):
    """So many `updates` in a row of the run's only optimizer have each taken so many backward passes."""

    updater: Updater
    backward_passes: int
    updates: int
    when: When = START


@dataclass(frozen=True, slots=True)
class StaleCast(Event):
    """This module still computes with a copy of its weights that autocast made several updates ago."""

    name: str
    when: When = START


@dataclass(frozen=True, slots=True)
class ModelOfCopies(Event):
    """An optimizer steps on tensors of its own, in the shapes of this model, which the gradients are taken for."""

    name: str
    updater: Updater
    updates: int
    has_changed: bool
    """Whether the model has, since the first update."""
    when: When = START
