"""What the sensors see of a watched run, as plain data. Checks read nothing else."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import ClassVar, NamedTuple


class When(NamedTuple):
    """Where a run stood. The epoch and the optimizer step count from 0."""

    epoch: int = 0
    step: int = 0
    place: str = ""
    """The user's file and line."""

    def at(self, place: str) -> "When":
        """Return the same moment at another line."""
        return When(self.epoch, self.step, place)


START = When()
Shape = tuple[int, ...]


class Event:
    """Something that has happened in the run."""

    __slots__ = ()
    is_sampled: ClassVar[bool] = False
    """Whether it is emitted only for some steps of a long run. `sampling.py` chooses them."""


@dataclass(frozen=True, slots=True)
class RunEnd(Event):
    """The program or the block is over. It has `succeeded` unless it raised or was stopped."""

    succeeded: bool = True
    when: When = START


class Aspect(Enum):
    """A kind of evidence that an engine can put out of the sensors' reach."""

    GRADIENT_USE = auto()
    """Whether a gradient reached an update before it was cleared."""
    GRADIENT_AGE = auto()
    """Whether an earlier update had applied a gradient."""
    OWNERSHIP = auto()
    """Which of a model's parameters an optimizer updates."""
    MODES = auto()
    WEIGHTS = auto()
    """Whether ranks hold equal weights."""
    VALUES = auto()
    """The values of an optimizer's parameters and of their gradients."""
    UPDATES = auto()
    """Whether there were any."""
    RANKS = auto()
    """What the job's other ranks did."""


@dataclass(frozen=True, slots=True)
class Unfollowed(Event):
    """Some evidence is missing, so a check that `relies_on` it cannot pass."""

    aspects: frozenset[Aspect]
    reason: str


# Loaders


@dataclass(frozen=True, slots=True, eq=False)
class Pass:
    """One pass over a loader, as it was set up. Passes are told apart by identity."""

    source: int = 0
    """The same for all passes over one dataset."""
    name: str = "the loader"
    when: When = START
    stage: str | None = None
    """The trainer's stage. `None` if the user's own code iterates."""
    length: int | None = None
    """In batches, as the loader states it. `None` if only the user's code could tell."""
    size: int | None = None
    """In samples, as the dataset states it."""
    batch_size: int | None = None
    is_stream: bool = True
    workers: int = 0
    drops_last: bool = False
    sampler: str = ""
    """The name of a sampler that is not known to draw each sample once."""
    lists_indices: bool = False
    """Whether that sampler is a plain list or array."""
    replaces: bool = False
    """Whether the sampler is known to draw with replacement."""
    shuffler: str = ""
    """The name of a sampler or stream that has `set_epoch`, and does not say that it keeps the order."""
    epoch_told: int | None = None
    """The epoch that this sampler holds."""
    shared_by: int = 1
    """How many ranks a `DistributedSampler` divides the samples between."""
    is_in_order: bool = False
    is_shuffled: bool = False
    """Whether torch's `RandomSampler` draws the order."""
    is_dispatched: bool = False
    """Whether this rank fetches the other ranks' batches too."""


@dataclass(frozen=True, slots=True)
class PassStart(Event):
    """A pass over a loader has begun."""

    loader: Pass


@dataclass(frozen=True, slots=True)
class Draw(Event):
    """A sampler gave the indices of one batch. These come in the sampler's order, however many workers there are."""

    loader: Pass
    indices: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class BatchMade(Event):
    """A dataset gave the samples of one batch. Each worker's come in its own order, and the workers in any."""

    loader: Pass
    worker: int = 0
    samples: int = 0
    indices: tuple[int, ...] = ()
    """Those of the samples that have a fingerprint. A stream has none."""
    fingerprints: tuple[int, ...] = ()
    """Checksums of the contents of a stream's first `FINGERPRINTED` samples, or of those with an index below that."""
    labels: tuple[int, ...] = ()
    """For the same samples, checksums of just their whole numbers and texts, which augmentation leaves alone."""
    knows_worker: bool = False
    """Whether anything in the worker has asked which of the workers it is."""

    FINGERPRINTED: ClassVar[int] = 512


@dataclass(frozen=True, slots=True)
class Pull(Event):
    """A loader gave a batch."""

    loader: Pass
    is_short: bool = False
    """Whether it has fewer rows than the first of its pass."""
    is_none: bool = False
    in_step: bool = False
    """Whether a trainer's step has pulled it for itself."""


@dataclass(frozen=True, slots=True)
class PassEnd(Event):
    """A pass is over: it has run out, or its iterator is gone."""

    loader: Pass
    pulled: int = 0
    is_exhausted: bool = False
    is_trained: bool = False
    """Whether its batches went to backward passes."""
    trained_by: int | None = None
    """Tells passes that train one model from those that train another."""
    is_dropped_at_once: bool = False
    """Its iterator was gone before its first batch was trained on, as with `next(iter(loader))`."""
    began: When = START
    when: When = START

    @property
    def is_complete(self) -> bool:
        return self.is_exhausted or self.pulled == self.loader.length


@dataclass(frozen=True, slots=True)
class BatchUse(Event):
    """A trainer's step took a batch of its `stage`. Without a stage, a forward or backward pass or an update ran."""

    user: str
    stage: str | None = None
    trains: bool = True
    is_one_batch: bool = True
    """False if its input has another shape than the batch, as when batches are joined or cut up."""


@dataclass(frozen=True, slots=True)
class BatchSplit(Event):
    """A model was given just one rank's share of a batch, as when ranks divide its samples or its positions."""


@dataclass(frozen=True, slots=True)
class Prefetched(Event):
    """A trainer that fetches ahead has handed on what it fetched: a batch, or the end of the data."""

    stage: str
    fetched_in: int
    """The number of the pass in which it was fetched."""
    used_in: int
    is_batch: bool = True
    restarts: bool = True
    """Whether each pass over the loader starts from its beginning, which a stream's need not."""
    when: When = START


# Models


@dataclass(frozen=True, slots=True)
class Mode:
    """The mode that a model ran in. Only layers whose result depends on the mode count."""

    model: int = 0
    in_eval: Mapping[int, str] = field(default_factory=dict)
    """For an updater's number, a part that is in eval mode although that updater has its parameters."""
    in_training: str = ""
    """A part that is in training mode as a whole."""
    has_layer_in_training: bool = False
    matters: bool = True
    """Whether any layer depends on the mode."""
    eval_called_at: str = ""
    modules_in_eval: Mapping[int, frozenset[int]] = field(default_factory=dict)
    """For an updater's number, the ids of the modules of its part in `in_eval`."""
    modules_in_training: frozenset[int] = frozenset()
    gathers_statistics: bool = False
    """Whether a layer with running statistics is in training mode."""
    has_statistics: bool = False
    """Whether there is such a layer, in either mode."""


@dataclass(frozen=True, slots=True)
class Forward(Event):
    """An outermost module was called. After two alike, further ones are left out, unless a check has a `doubt`."""

    is_sampled = True

    name: str
    mode: Mode
    has_grad: bool = True
    """It is true too in a reentrant checkpoint, in a pass that trains: the backward pass repeats the call."""
    stage: str | None = None
    """That of a trainer's step. It is "train" anywhere else in a pass that trains, or that belongs to a trainer."""
    loader: Pass | None = None
    when: When = START
    is_repeat: bool = False
    """Whether the model's last call had the same input, or `train()` was called and this one has copies of a batch."""
    was_asked_to_train: bool = False
    """Whether `train()` has been called since the last update."""
    is_sole_model: bool = False
    """Whether the one updater of a loop without stages trains this model."""
    grad_calls: int = 0
    """How often `autograd.grad` has run."""
    is_rollout: bool = False
    """Whether the program's names say that it acts or generates. It is told only without gradients and a loader."""
    is_named_evaluation: bool = False
    """Whether they say that it evaluates. It is told only with gradients, and without a loader."""
    number: int = 0
    """Counts the calls with gradients and without a loader, of models that learn. Those that are left out count too."""


@dataclass(frozen=True, slots=True)
class ResultTrained(Event):
    """The result of a `Forward` that `is_named_evaluation` has gone to a backward pass, and an update has followed."""

    place: str


# Gradients. A few of each updater's parameters stand for all, and events name them by numbers.


class Updater(NamedTuple):
    """What changes parameters: an optimizer of any library, or code that does it by hand."""

    number: int
    name: str
    made_at: str = ""


@dataclass(frozen=True, slots=True)
class Backward(Event):
    """A backward pass has run. It may stand for several `times`, of which only the last was examined."""

    is_sampled = True

    parameters: tuple[int, ...]
    """Those that got a gradient."""
    added_to: tuple[int, ...] = ()
    """Those among them that still held a gradient which an update had applied."""
    optimizers: tuple[Updater, ...] = ()
    """Those that have the parameters."""
    when: When = START
    loader: Pass | None = None
    batch: int = 0
    """How many batches had been pulled in the run."""
    feeds_inputs: bool = False
    """Whether a tensor that is no parameter got a gradient too."""
    times: int = 1
    is_read_next: bool = False
    """Whether the user's code goes on to name the gradients, which it may copy."""
    may_be_read_next: bool = False
    """Whether it goes on to call a function that does."""


@dataclass(frozen=True, slots=True)
class Clear(Event):
    """Some parameters' gradients were set to zero, or dropped."""

    is_sampled = True

    parameters: tuple[int, ...]
    when: When = START
    in_closure: bool = False
    """Whether a step that calls its closure several times, as L-BFGS does, has cleared them."""


@dataclass(frozen=True, slots=True)
class Update(Event):
    """Weights were updated. It may stand for several `times`, which were only counted."""

    is_sampled = True

    updater: Updater
    parameters: tuple[int, ...] = ()
    """Those that had a gradient."""
    sharers: tuple[int, ...] = ()
    """The numbers of other optimizers that have some of these parameters."""
    repeated: tuple[int, ...] = ()
    """Those whose gradient an earlier update had applied, and that no backward pass has fed since."""
    is_repeat_proven: bool = True
    """False if the gradients' values could not be compared with those of that earlier update."""
    listed_twice: int = 0
    """How many parameters the optimizer has more than once."""
    unfed_parts: frozenset[str] = frozenset()
    """Parts of a model that ran in eval mode and got no gradients, as a teacher under `no_grad` does not."""
    is_by_hand: bool = False
    when: When = START
    loader: Pass | None = None
    batch: int = 0
    times: int = 1


@dataclass(frozen=True, slots=True)
class GradientUse(Event):
    """Gradients were used without an update: to perturb the weights, or by a scaler that found an overflow."""

    is_sampled = True

    parameters: tuple[int, ...]
    optimizers: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class GradientsHooked(Event):
    """The program has a hook that reads gradients during a backward pass, as for a saliency map or a curvature."""


@dataclass(frozen=True, slots=True)
class OptimizerWaits(Event):
    """The source has this optimizer step under a condition, as a discriminator's that starts late."""

    number: int


class Stray(NamedTuple):
    """A parameter that got a gradient, is in no optimizer, and has not been seen to change."""

    number: int
    name: str
    is_in_eval_mode: bool = False
    is_of_batch_norm: bool = False
    layer: int | None = None
    """The id of the module that it belongs to."""
    was_trained: bool = False
    """Whether it had been changed more often than making and loading a model explains."""
    is_a_copy: bool = False
    """Whether its module came from `deepcopy` or from a pickle, and so may have been trained.

    The clones that fill a `ModuleList` do not count.
    """


@dataclass(frozen=True, slots=True)
class GraphSearch(Event):
    """The whole graph of a backward pass was searched."""

    strays: tuple[Stray, ...] = ()
    adopted: tuple[int, ...] = ()
    """The numbers of earlier strays that have changed, or that an optimizer has now."""
    when: When = START


# Schedulers


@dataclass(frozen=True, slots=True)
class SchedulerMade(Event):
    """A learning rate scheduler was made."""

    number: int
    name: str
    optimizer: int
    """An `Updater`'s number. For a wrapper such as Lookahead, an `Update` may have that of the optimizer inside."""
    when: When = START
    is_for_steps: bool = False
    """Whether its class is meant to step after each update."""
    is_in_a_call: bool = False
    """Whether it was made while a trainer ran."""
    is_trainers_own: bool = False
    length: int | None = None
    """After so many of its steps, its settings say that it has done all that it was made for."""
    turns_back: bool = False
    """Whether the rate rises again after that."""
    needs_position: bool = True
    """False if the next rate follows from the last one alone."""
    settings: frozenset[str] = frozenset()
    """The names of its public attributes, which its state has too."""
    repeats: bool = False
    """Whether it is made to begin again after its `length`."""
    is_torchs: bool = True


@dataclass(frozen=True, slots=True)
class SchedulerStep(Event):
    """A scheduler has stepped. Steps before the run's first backward pass count as set-up, and are left out."""

    number: int
    successor: int | None = None
    """An optimizer that now updates the parameters of the scheduler's own, at rates of its own."""
    position: int | None = None
    """How many steps it had made before this one, by its own count."""
    is_second_phase: bool = False
    """Whether the successor is of another class, and took over after the scheduler's own had stepped."""


@dataclass(frozen=True, slots=True)
class SchedulerWaits(Event):
    """This scheduler steps under a condition in the source, or on a trainer's event."""

    number: int


@dataclass(frozen=True, slots=True)
class SchedulerHandover(Event):
    """A trainer, or another scheduler, has taken on stepping this one."""

    number: int


# Trainers. Each call of an entry point, such as `fit`, has a number.


@dataclass(frozen=True, slots=True, eq=False)
class Hook:
    """One hook of one object, in one call of a trainer. Hooks are told apart by identity."""

    call: int
    name: str
    title: str
    """As `Class.name`."""
    host: int = 0
    """The same for all hooks of one object."""
    place: str = ""
    """Empty unless the user defined it."""
    site: str = ""
    """Its name in the lifecycle, such as `callback.on_train_start`, if it has to keep to that."""


@dataclass(frozen=True, slots=True)
class HooksFound(Event):
    """These hooks of one object have places in the lifecycle of `entry_point`."""

    entry_point: str
    hooks: tuple[Hook, ...]


@dataclass(frozen=True, slots=True)
class TransferFound(Event):
    """This hook is due once on each batch."""

    hook: Hook
    changes_nothing: bool = False


@dataclass(frozen=True, slots=True)
class HookCall(Event):
    """A hook that has a place in the lifecycle is entered."""

    hook: Hook
    caller: Hook | None = None
    """The running hook whose own code has called it."""


@dataclass(frozen=True, slots=True)
class BatchEnd(Event):
    """A trainer is done with a batch. It has no `stage` if the trainer did not hand it to a step.

    One that would equal the call's last is left out.
    """

    call: int
    stage: str | None
    transfers: tuple[Hook, ...] = ()
    """The transfer hooks that were given the batch, each as often as it was."""
    repeated_at: When | None = None
    """Where one of them was first given it again."""


@dataclass(frozen=True, slots=True)
class CutShort(Event):
    """A trainer has left its usual course for a good reason: a stop, a skipped batch or an exception."""

    call: int


@dataclass(frozen=True, slots=True)
class ValidationDue(Event):
    """In a stretch of training, so many validations were `due`, and so many `ran`."""

    due: int
    ran: int
    has_run_dry: bool = False
    """Whether the training loader ended before its length."""
    when: When = START


class Defined(NamedTuple):
    """A hook of the user's, or a method that looks like one, at the end of a trainer's call."""

    title: str
    place: str
    calls: int
    occasion: str | None
    """What it should run on. `None` if that depends on settings."""
    obstacle: str = ""
    """Why the trainer would not call it, as the end of a sentence."""
    may_be_meant: bool = False


@dataclass(frozen=True, slots=True)
class CallEnd(Event):
    """A call of a trainer is over."""

    call: int
    succeeded: bool = True
    defined: tuple[Defined, ...] = ()
    occasions: frozenset[str] = frozenset()
    """Those that came in this call."""
    when: When = START


# Ranks. These come just before the run's end, if it has several.


class Weights(NamedTuple):
    """A few values of each of an optimizer's parameters, after so many updates. One that is sharded has none."""

    updates: int
    when: When
    values: list[list[float]]


class Footprint(NamedTuple):
    """A few values of one parameter, just before an update and just after it."""

    update: int
    before: tuple[float, ...]
    after: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Replica(Event):
    """This rank's copy of the weights of one optimizer."""

    names: list[str]
    history: list[Weights]
    """From before the first update to the end."""
    is_data_parallel: bool = False
    """Whether a wrapper such as `DistributedDataParallel` says that all ranks train one model."""
    ends_as_trained: bool = True
    """Whether nothing has changed the weights since the last update, as loading the best ones on one rank would."""
    same_batch_as: list[int] = field(default_factory=list)
    """The ranks that split each layer with this one, and so need the same batches."""
    local: list[int] = field(default_factory=list)
    """The positions of the parameters that the wrapper is told to leave to each rank."""
    loose: list[int] = field(default_factory=list)
    """The positions of those that are in no model."""
    trail: list[Footprint] = field(default_factory=list)
    """Of the latest updates."""
