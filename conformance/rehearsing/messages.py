"""What a job's processes and the command tell each other."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

SOCKET = "socket"
"""Its name in the folder that the command shares with the job."""


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")


class TensorRole(StrEnum):
    TRAINED = "trained"
    """A parameter that an optimizer has."""
    WEIGHT = "weight"
    """Any other parameter, or a tensor that shadows one, as in a moving average."""
    BUFFER = "buffer"
    CACHE = "cache"
    """A buffer that `state_dict` leaves out."""
    OPTIMIZER = "optimizer"
    VARIABLE = "variable"


class Value(_Model):
    role: TensorRole
    digest: int
    norm: float = 0.0
    text: str = ""
    """A variable's value, if it is a number."""
    optimizer: str = ""
    is_used: bool = False
    """Whether its model takes part in training."""


class Plateau(_Model):
    scores_seen: int
    best: float
    bad_scores: int


class Counter(_Model):
    """The variable that ends the training loop."""

    name: str
    value: int
    remaining: int
    """What is left until the loop's bound. Without a known bound, it is the negative of the value."""
    place: str
    may_end_otherwise: bool = False


class State(_Model):
    """All that a job is seen to keep, at one moment."""

    values: dict[str, Value] = {}
    held_in: dict[str, str] = {}
    """For each trained model that shares its class with another, by its title: the variable that holds it."""
    weights: int = 0
    """A digest of all the trained parameters."""
    gradients: float = 0.0
    """Their norm."""
    scalers: list[dict[str, float]] = []
    plateaus: dict[str, Plateau] = {}
    forecasts: dict[str, list[float]] = {}
    """By optimizer, the rates that its scheduler will set."""
    counter: Counter | None = None
    random: dict[str, int] = {}
    size: int = 0
    """In bytes."""


class BatchDigest(_Model):
    digest: int
    rows: tuple[int, ...] = ()
    labels: tuple[int, ...] = ()
    indices: tuple[int, ...] = ()
    loader: str = ""
    """Empty if no loader gave it, and it is what the model was given."""
    pass_number: int = 0
    number: int = 0
    """How many batches the process had pulled before, from any loader."""
    replaced_by: int | None = None
    """The digest of the batch that the program was given in its place."""
    has_workers: bool = False
    has_lasting_workers: bool = False
    place: str = ""


class Opening(_Model):
    """A feed begins. The process waits for an `Order`."""

    kind: Literal["opening"] = "opening"
    weights: int = 0
    random: dict[str, int] = {}
    """A digest of each generator that has been seeded or drawn from."""
    is_again: bool = False
    handles_sigterm: bool = False
    trainer: tuple[str, str] = ("torch", "")


class Drawing(_Model):
    """A loader is about to draw its order or its workers' seeds. The process waits for an `Order`."""

    kind: Literal["drawing"] = "drawing"
    moment: str
    random: dict[str, int] = {}


class Described(_Model):
    kind: Literal["described"] = "described"
    state: State


class Fed(_Model):
    """A feed has reached its backward pass."""

    kind: Literal["fed"] = "fed"
    batch: BatchDigest | None = None
    other_batches: int = 0
    """A digest of those from further loaders."""
    inputs: int = 0
    """A digest of the first tensor that the model was given."""
    loss: float = 0.0
    frozen: frozenset[str] = frozenset()
    learning: frozenset[str] = frozenset()
    in_eval_mode: frozenset[str] = frozenset()
    in_training_mode: frozenset[str] = frozenset()
    evaluated: frozenset[int] = frozenset()
    """The rows that were given to a model without gradients, since the feed before."""
    has_evaluated_since_saving: bool = False
    """Whether some of them came after the latest save."""
    place: str = ""


class Logged(_Model):
    kind: Literal["logged"] = "logged"
    values: dict[str, float] = {}
    step: int | None = None


class Updated(_Model):
    kind: Literal["updated"] = "updated"
    optimizer: str = ""
    settings: list[dict[str, float]] = []
    gradients: int = 0
    gradient_norm: float = 0.0
    weights: int = 0
    weight_norm: float = 0.0
    place: str = ""


class Saving(_Model):
    """The trained weights are being written somewhere."""

    kind: Literal["saving"] = "saving"
    state: State | None = None
    """`None` if another thread writes them, or if only the file has shown it."""
    is_in_background: bool = False
    place: str = ""


class Wrote(_Model):
    """The files that were written since the feed before."""

    kind: Literal["wrote"] = "wrote"
    checkpoints: list[str] = []
    others: list[str] = []
    has_optimizer: bool = False


class SaveDue(_Model):
    """A trainer that was asked to keep its latest state has come to an occasion for saving."""

    kind: Literal["save_due"] = "save_due"


class Read(_Model):
    """A file that looks like a checkpoint has been opened."""

    kind: Literal["read"] = "read"
    path: str
    """As the program has named it, but absolute."""
    target: str
    """Behind any links."""
    place: str = ""
    is_loaded: bool = False
    """Whether a model or an optimizer was then loaded."""


class Folder(_Model):
    """Before training, a folder that was there already has been listed, or was to be made."""

    kind: Literal["folder"] = "folder"
    path: str
    was_to_be_made: bool = False


class Probed(_Model):
    """What an experiment on a copy of the model has shown. An empty `text` is a pass."""

    kind: Literal["probed"] = "probed"
    check: str
    text: str = ""
    is_note: bool = False


class Fault(_Model):
    kind: Literal["fault"] = "fault"
    text: str


Message = (
    Opening | Drawing | Described | Fed | Logged | Updated | Saving | Wrote | SaveDue | Read | Folder | Probed | Fault
)


class Envelope(_Model):
    rank: int
    world_size: int
    message: Annotated[Message, Field(discriminator="kind")]


class Order(_Model):
    """What a waiting process is to do. Each text is the path of a file."""

    describe: bool = False
    forecast: bool = False
    keep_state: str = ""
    restore_state: str = ""
    keep_random: str = ""
    restore_random: str = ""
    copy_batches: bool = False
    keep_batch: str = ""
    replace_batches: dict[int, str] = {}
    """By the number of the batch that is to give way."""
    set_settings: dict[str, list[dict[str, float]]] = {}
    """By optimizer, the settings for its next update."""
    follow_forwards: bool = False
    """Get ready to `probe` a later feed, whose model may be entered before it opens."""
    probe: bool = False
    terminate: bool = False
