"""The settings that a run was given, what its source does with them, and what was in effect."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from math import isclose
from typing import NamedTuple

from conformance.watching.events import START, Event, When


class Meaning(StrEnum):
    """What a setting is, if its name makes that plain."""

    RATE = "learning rate"
    DECAY = "weight decay"
    MOMENTUM = "momentum"
    BETA = "beta"
    BATCH = "batch size"
    WORKERS = "number of workers"
    SHUFFLE = "shuffling"
    DROPOUT = "dropout"
    SMOOTHING = "label smoothing"
    CLIPPING = "clipping limit"
    ACCUMULATION = "accumulation"
    WARM_UP = "warm-up"
    EPOCHS = "number of epochs"
    EPOCH_LENGTH = "length of an epoch"
    SEED = "seed"
    PRECISION = "mixed precision"
    FREEZING = "freezing"
    LOADING = "loading"


_PART = "(d|g|dis|disc|discriminator|gen|generator|actor|critic|policy|value|encoder|decoder|backbone|head)"
_NAMES = {
    Meaning.RATE: f"(base|init|initial)?(lr|learningrate)|{_PART}(lr|learningrate)|(lr|learningrate){_PART}",
    Meaning.DECAY: "weightdecay|wd|wdecay",
    Meaning.MOMENTUM: "(sgd)?momentum",
    Meaning.BETA: "(adam)?beta[12]",
    Meaning.BATCH: "(perdevice|pergpu|micro)?(train)?batchsize|bs",
    Meaning.WORKERS: "(num|n)?workers",
    Meaning.SHUFFLE: "shuffle",
    Meaning.DROPOUT: "dropout(rate|prob|p|ratio)?|droprate|pdropout",
    Meaning.SMOOTHING: "labelsmooth(ing)?(factor)?",
    Meaning.CLIPPING: "grad(ient)?clip(ping)?(val|value|norm)?|clipgrad(norm|value)?|clipnorm|maxgradnorm",
    Meaning.ACCUMULATION: "(grad|gradient)?accum(ulation|ulate)?(steps|iter|gradbatches)|gradaccum",
    Meaning.WARM_UP: "(num|lr)?warmup(steps|epochs|iters|ratio)",
    Meaning.EPOCHS: "(num|n|max|total|numtrain)?epochs|(num|n|max)epoch",
    Meaning.EPOCH_LENGTH: "(steps|iters|iterations|updates)perepoch|epoch(iters|steps|length)",
    Meaning.SEED: "(random|manual)?seed",
    Meaning.PRECISION: "(use)?(amp|fp16|bf16|mixedprecision)",
    Meaning.FREEZING: "freeze(backbone|encoder|base|features|embeddings?)?",
    Meaning.LOADING: "resume(from)?(checkpoint|path)?|pretrained(path|weights|checkpoint)|initcheckpoint",
}
SWITCHES = frozenset({Meaning.SHUFFLE, Meaning.PRECISION, Meaning.FREEZING, Meaning.LOADING})
"""These are on or off. All others are numbers."""


def plain(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def meaning_of(name: str) -> Meaning | None:
    word = plain(name)
    return next((meaning for meaning, pattern in _NAMES.items() if re.fullmatch(pattern, word)), None)


def is_for_a_part(name: str) -> bool:
    """Return whether a rate's name gives it to one part of the model, as `critic_lr` does."""
    return re.fullmatch(f"{_PART}l.*|l.*{_PART}", plain(name)) is not None


class Holder(Enum):
    CONFIGURATION = auto()
    CONSTANT = auto()
    ARGUMENT = auto()
    """Of a function that is running."""
    OBJECT = auto()
    """One of the user's that does more than hold settings."""
    TRAINER = auto()
    """A library's, whose code reads the setting."""


class Setting(NamedTuple):
    name: str
    value: float | None
    """A number or a flag. Of a text it says only whether it is empty, since a text may be a secret."""
    holder: Holder = Holder.CONFIGURATION
    path: tuple[str, ...] = ()
    """The variable and the attributes or keys that lead to the holder. For an argument, the function's name."""
    is_text: bool = False
    is_a_default: bool = False
    """Whether it has the value that its function or its class takes when given none."""

    @property
    def title(self) -> str:
        if self.holder is Holder.ARGUMENT:
            return f"`{self.name}` of `{self.path[0]}`"
        return f"`{'.'.join((*self.path, self.name))}`"


@dataclass
class Uses:
    """Where the program's source takes a setting, through any variables, attributes and functions of its own."""

    is_read: bool = False
    """Whether any code names it, if only to print it."""
    is_tested: bool = False
    is_computed_with: bool = False
    """Also if it goes where it cannot be followed."""
    is_in_a_branch: bool = False
    """Whether a use depends on a choice, so that it need not run."""
    callees: set[str] = field(default_factory=set)
    """The functions and classes of libraries that get it."""
    loop_excess: set[int] = field(default_factory=set)
    """For each `range` that it ends, how many more rounds than the setting that may have."""

    @property
    def lead_nowhere(self) -> bool:
        return not (self.is_computed_with or self.is_in_a_branch or self.callees or self.loop_excess)


class LeftAtDefault(NamedTuple):
    """An object of this class has kept its constructor's default for a setting."""

    owner: str
    value: float


@dataclass(frozen=True, slots=True)
class InEffect(Event):
    """What the run has done. It comes at its end, before the settings."""

    values: Mapping[Meaning, frozenset[float]] = field(default_factory=dict)
    """A meaning is left out if the run could not show it, as momentum is under Adam."""
    optimizers: frozenset[str] = frozenset()
    """The names of their classes."""
    settings: int = 0
    """How many were compared."""


@dataclass(frozen=True, slots=True)
class SettingUnseen(Event):
    """The value of a setting was nowhere in effect."""

    setting: Setting
    uses: Uses
    is_typed: bool = False
    """Whether the command line has it."""
    has_rival: bool = False
    """Whether another setting of the same meaning was in effect, and is no mere default."""
    left_at_default: LeftAtDefault | None = None
    when: When = START


class Fault(Enum):
    UNREAD = auto()
    TAKEN_FOR_TRUE = auto()
    """A word such as `False` went through `type=bool`."""
    KEPT_AS_TEXT = auto()
    """Such a word stayed a text, and is only tested for truth."""
    OVERWRITTEN = auto()
    UNKNOWN = auto()
    """The parser has only an option that is spelt much like it, and the program drops what it does not know."""


@dataclass(frozen=True, slots=True)
class OptionLost(Event):
    """An option on the command line has not reached the program as it was typed."""

    option: str
    name: str
    fault: Fault
    when: When = START


def is_among(value: float, values: frozenset[float] | set[float]) -> bool:
    return any(isclose(value, other, rel_tol=1e-6) for other in values)
