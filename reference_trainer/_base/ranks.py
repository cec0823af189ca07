"""What the loops ask of the job's processes, answered for a job of one."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from torch import Tensor

from reference_trainer._base.signals import Signals

_Value = TypeVar("_Value")
Fetch = Callable[[], Any]


class OneRank:
    """Stands for the processes of a job that has only one.

    `ManyRanks` overrides these methods, so nothing that calls them needs to know which of the two it has.

    Every rank has to make the same calls in the same order. An `occasion` names the call in the error if they do not.
    """

    rank = 0
    size = 1
    data_rank = 0
    data_size = 1
    """Which share of the data this rank has, and of how many. Ranks that split a layer among them have the same."""
    allows_inference_mode = True

    def __init__(self, signals: Signals) -> None:
        self._signals = signals

    def joined(self) -> AbstractContextManager[None]:
        """Surrounds an entry point, and all of its cleaning up."""
        return nullcontext()

    def together(self, occasion: str) -> AbstractContextManager[None]:
        """Every rank waits for the others at the end of the block, and learns of an error in theirs."""
        return nullcontext()

    def from_first(self, occasion: str, value: _Value) -> _Value:
        """Return the first rank's `value`, so that all ranks decide alike. After a failure, each is on its own."""
        return value

    def on_any(self, occasion: str, flag: bool) -> bool:
        """Whether `flag` is set on any rank."""
        return flag

    def fail(self, error: BaseException) -> None:
        """Tell the others that this rank will come to no more meetings."""

    def agree_on_stopping(self) -> None:
        """Have every rank know of any rank's stop request or signal."""

    def stop_if_signalled(self) -> None:
        """`agree_on_stopping`, and then end the run if there has been a signal."""
        if self._signals.received:
            self._signals.stop()

    def shard(self, loader: Any, shuffles: bool, seed: Callable[[], int]) -> Any:
        """Return a loader that gives this rank's share of the data."""
        return loader

    def common_count(self, count: float) -> float:
        """How many training batches every rank has."""
        return count

    def fetching_alone(self, fetch: Fetch) -> Fetch:
        """`fetch`, for a loop in which the ranks meet after each call."""
        return fetch

    def fetching_together(self, batches: Any) -> Fetch:
        """The fetch of a training `LoaderPass` that can end on one rank alone, leaving the others waiting."""
        fetch: Fetch = batches.next_or_end
        return fetch

    def before_late_update(self) -> None:
        """The data has ended inside an accumulation window, whose gradients are about to be applied."""

    def before_evaluation(self) -> None:
        """All ranks are about to evaluate."""

    def before_evaluation_step(self) -> None:
        """End the run if there has been a signal. Training does that after a batch, and evaluation before one."""
        if self._signals.received:
            self._signals.stop()

    def after_evaluation_loader(self) -> None:
        """Ranks may have had different numbers of its batches."""

    def gather_state(self, own: dict[str, Any]) -> dict[str, Any]:
        """What to add to the first rank's part of a checkpoint, given this rank's."""
        return {}

    def restore_state(self, saved: dict[str, Any]) -> None:
        """Call this once the parameters have their gradients back."""

    def gradient_state(self, parameters: list[Tensor]) -> dict[str, Any]:
        """Return the entries for their gradients in this rank's part of a checkpoint."""
        return {"gradients": [parameter.grad for parameter in parameters]}

    def load_gradient_state(self, parameters: list[Tensor], saved: dict[str, Any]) -> bool:
        """Give the parameters their gradients back. Returns whether `saved` had any."""
        for parameter, gradient in zip(parameters, saved.get("gradients", ()), strict=False):
            parameter.grad = None if gradient is None else gradient.to(parameter.device, parameter.dtype)
        return bool(saved.get("gradients"))
