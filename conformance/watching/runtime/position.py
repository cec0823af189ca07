"""Where the run stands: in which call of a trainer, at which epoch and step, and on which rank."""

from typing import Any, NamedTuple

import torch

from conformance.watching.events import When
from conformance.watching.runtime.places import here

BACKWARD_ROW = "[Torch].backward"


class TrainerCall:
    """One call of a trainer's entry point. This base class stands for a trainer that says nothing of its stages."""

    model: torch.nn.Module | None = None
    """The module whose mode counts for all the modules in it."""
    times_forward = True
    """False if the trainer's steps have rows of their own."""
    backward_row = BACKWARD_ROW
    step_stage: str | None = None
    """The stage, while a step is running."""
    in_hook = False

    def __init__(self, row: str) -> None:
        self.row = row
        self.called_at = here()

    @property
    def stage(self) -> str | None:
        """One of "train", "val", "sanity", "test" and "predict"."""
        return None

    def fetch_row(self, loader: Any) -> str | None:
        """Return the profile's row for a loader, without `_iter` or `_next`. `None` leaves that to the batches' use."""
        return None

    def counters(self) -> tuple[int, int] | None:
        """Return the epoch and the step, if the trainer counts them."""
        return None


class _Outer(NamedTuple):
    call: TrainerCall | None
    epoch: int
    step: int


class Position:
    """The trainer's call, the run's counts and the rank. Only its methods change them."""

    def __init__(self) -> None:
        self.call: TrainerCall | None = None
        """The innermost."""
        self.trainer = ("torch", str(torch.__version__))
        """The name and the version of the one that ran last."""
        self.epoch = 0
        self.step = 0
        self.batches = 0
        self.backward_passes = 0
        self.grad_calls = 0
        """Those of `torch.autograd.grad`, which leave nothing on the parameters."""
        self.updates = 0
        self.rank = 0
        self.world_size = 1
        self._outer: list[_Outer] = []

    def when(self, place: str = "") -> When:
        return When(self.epoch, self.step, place)

    def now(self) -> When:
        """Return the exact position, with the user's line. It is slower than `when`."""
        self.ask_trainer()
        return self.when(here())

    def ask_trainer(self) -> None:
        if self.call is not None and (counters := self.call.counters()):
            self.epoch, self.step = counters

    def ask_process_group(self) -> None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self.rank = torch.distributed.get_rank()
            self.world_size = torch.distributed.get_world_size()

    def name_trainer(self, name: str, version: str) -> None:
        self.trainer = name, version

    def enter(self, call: TrainerCall) -> None:
        self._outer.append(_Outer(self.call, self.epoch, self.step))
        self.call = call

    def leave(self) -> None:
        outer = self._outer.pop()
        self.call = outer.call
        if outer.call is not None:
            self.epoch = outer.epoch
            self.step = outer.step

    def is_outermost(self, call: TrainerCall) -> bool:
        return len(self._outer) == 1 and self.call is call

    def begin_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def count_batch(self) -> None:
        self.batches += 1

    def count_backward_pass(self) -> None:
        self.backward_passes += 1

    def count_grad_call(self) -> None:
        self.grad_calls += 1

    def count_update(self, own_updates: int) -> None:
        """Count an update. Without a trainer, the step is the updater's own count."""
        self.updates += 1
        self.step = own_updates if self.call is None else self.step + 1
