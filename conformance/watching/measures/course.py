"""The run as a whole: its counts, its epochs and its vital signs."""

from dataclasses import dataclass

from conformance.watching.events import START, Event, Pass, Updater, When


@dataclass(frozen=True, slots=True)
class Tally(Event):
    """All that the run has done. It comes just before the run's end."""

    updates: int = 0
    backward_passes: int = 0
    """With those of `torch.autograd.grad`."""
    forward_passes: int = 0
    optimizer: Updater | None = None
    """The first that was made while the run was watched."""
    has_compiled: bool = False
    """Whether `torch.compile` has compiled anything. Module calls inside such code are not seen."""
    is_told_to_evaluate: bool = False
    """Whether the command line has an option such as `--evaluate` or `--test-only`."""
    has_searched: bool = False
    """Whether the program kept changing an optimizer's weights between calls, before any backward pass."""


@dataclass(frozen=True, slots=True)
class Epoch(Event):
    """A pass that trains has given so many batches, which led to so many backward passes."""

    batches: int
    backward_passes: int
    when: When = START


@dataclass(frozen=True, slots=True)
class Pulse(Event):
    """The run's vital signs, over the backward passes since the last pulse."""

    steps: int
    """How many the run has made, whatever trained in them."""
    backward_passes: int = 0
    when: When = START
    has_optimizer: bool = True
    loss: float | None = None
    """The mean of those that were finite."""
    rate: float | None = None
    gradient_norm: float | None = None
    step_seconds: float | None = None
    quickest_step_seconds: float | None = None
    memory: int = 0
    """In bytes: the process's, and what tensors take on the current CUDA device."""
    oldest_graph: When | None = None
    """Where the oldest graph was made that is still alive, if those of many steps since are too."""
    oldest_graph_age: int = 0
    """In backward passes."""


@dataclass(frozen=True, slots=True)
class Hoard(Event):
    """A variable of the user's that has grown with the run."""

    name: str
    place: str
    keeps_graphs: bool


@dataclass(frozen=True, slots=True)
class Progress(Event):
    """Some batches in a row that a model ran on.

    One without updates is told of only if the model ran from the very lines from which it was trained on that data.
    """

    loader: Pass
    name: str
    batches: int
    backward_passes: int
    """With those of `torch.autograd.grad`."""
    updates: int
    when: When = START
    """Where it began."""
    has_grad: bool = True
    is_left_in_eval: bool = False
    """Whether the model was trained in training mode, and has been in eval mode since an evaluation."""
    evaluations: int = 0
    """How often the run had turned to evaluating before it."""
    may_ask_for_mode: bool = True
    """For a pause in eval mode: whether the program's source asks for the mode, other than for dropout."""
