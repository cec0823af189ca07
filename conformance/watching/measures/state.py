"""Weights and optimizers that are saved, loaded or swapped."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from conformance.watching.events import START, Event, Pass, Shape, Updater, When


@dataclass(frozen=True, slots=True)
class Evaluated(Event):
    """A model has taken the first batch of a pass that does not train, after training has begun."""

    model: int
    name: str
    loader: Pass
    has_first_weights: bool = False
    """Whether they are those that a trained model began with."""
    has_no_statistics: bool = False
    """Whether it is a copy whose batch normalization has learned weights, and the statistics of a new layer."""
    when: When = START


@dataclass(frozen=True, slots=True)
class WeightsSwapped(Event):
    """Other weights were put into a model for an evaluation, and training has gone on from those."""

    name: str
    when: When = START


@dataclass(frozen=True, slots=True)
class WeightsLoad(Event):
    """`load_state_dict` of a module has returned."""

    module: int
    name: str
    given: int = 0
    """How many entries the state had."""
    taken: int = 0
    missing: dict[str, Shape] = field(default_factory=dict)
    """The module's parameters that the state lacked."""
    unexpected: dict[str, Shape] = field(default_factory=dict)
    lacks_statistics: bool = False
    """Whether the state had the weights of a normalization, and not its running statistics."""
    size: int = 0
    """How many values the module's parameters have."""
    is_own_memory: bool = False
    """Whether the state held only the module's very tensors, unchanged by hand."""
    updates_since_taken: int = 0
    """For such a state, the updates since `state_dict()` made it."""
    follows_a_file: bool = False
    """Whether a file of weights has been read since the last load."""
    is_users_start: bool = False
    """Whether the user's own code loads before any update, so from elsewhere than this run."""
    when: When = START
    layers: frozenset[int] = frozenset()
    """The ids of the layers that have got weights."""


@dataclass(frozen=True, slots=True)
class FileUnused(Event):
    """A file had weights that fit this model. Nothing loaded them, and the model runs with others."""

    name: str
    when: When = START


@dataclass(frozen=True, slots=True)
class LoadUndone(Event):
    """Most of the weights that a module had loaded were others by the next backward pass."""

    name: str
    when: When = START


@dataclass(frozen=True, slots=True)
class LoadedNan(Event):
    """A module has loaded weights from a file, and some are NaN."""

    name: str
    when: When = START


@dataclass(frozen=True, slots=True)
class StaleSave(Event):
    """A `state_dict()` is being saved that was kept without a copy, and so has followed so many `updates`."""

    name: str
    updates: int
    when: When = START


class SavedOptimizer(NamedTuple):
    """An optimizer's state in a file."""

    rate: float | None
    first_rate: float | None
    """Before any schedule, if it had one."""
    parameters: int
    has_state: bool


class SavedSchedule(NamedTuple):
    settings: frozenset[str]
    """Their names, which tell one class of scheduler from another."""
    position: int


@dataclass(frozen=True, slots=True)
class FileRead(Event):
    """`torch.load` has read a file."""

    optimizers: tuple[SavedOptimizer, ...] = ()
    has_weights: bool = False
    when: When = START
    has_scaler: bool = False
    schedules: tuple[SavedSchedule, ...] = ()

    @property
    def has_schedule(self) -> bool:
        """Whether it has the state of a scheduler that has stepped."""
        return any(schedule.position > 0 for schedule in self.schedules)


@dataclass(frozen=True, slots=True)
class ScalerLoad(Event):
    """A gradient scaler is about to load a state."""


@dataclass(frozen=True, slots=True)
class OptimizerLoad(Event):
    """`load_state_dict` of an optimizer has returned."""

    updater: Updater
    saved: SavedOptimizer
    when: When = START


@dataclass(frozen=True, slots=True)
class FirstStep(Event):
    """An optimizer is about to step for the first time, with these settings and this state."""

    updater: Updater
    settings: SavedOptimizer
    keeps_state: bool = False
    """Whether it is one of torch's whose updates depend on earlier gradients."""


class Weighed(Enum):
    """What a saved copy of a trained model holds."""

    FIRST = auto()
    """The very weights that training began with."""
    EARLY = auto()
    """Those of its first evaluation after an update."""
    UNRELATED = auto()
    """Those of a new module, which have nothing in common with the first or the trained ones."""
    OTHER = auto()


@dataclass(frozen=True, slots=True)
class ModelSaved(Event):
    """Weights that fit a model are being saved, after training has moved the model's own."""

    model: int
    name: str
    weights: Weighed
    when: When = START
    has_optimizer: bool = False
    """Whether the file also has the state of an optimizer that has stepped."""
    is_named_best: bool = False


@dataclass(frozen=True, slots=True)
class PartsUnsaved(Event):
    """These trained parts belong with what is being saved, and no file has had them so far. There may be none."""

    parts: tuple[str, ...]
    when: When = START


class Fixture(NamedTuple):
    """A few values of a module's tensor that no optimizer updates."""

    name: str
    values: list[float]


@dataclass(frozen=True, slots=True)
class RankFixtures(Event):
    """What this rank of a data-parallel job holds beside the weights that it trains."""

    constants: list[Fixture] = field(default_factory=list)
    """The buffers and frozen parameters that have stayed as they were at the first step."""
    began: When = START
    statistics: list[Fixture] = field(default_factory=list)
    """The running means at its latest evaluation, of a model whose wrapper does not share them out."""
    evaluated: When = START
