"""What `ManyRanks` needs of a way to spread one module over the ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from reference_trainer._distributed.host_group import HostGroup
from reference_trainer.profilers import Profiler

State = dict[str, Any]


class Parallelism(ABC):
    """One is made for each entry point: a `Wrapping` for copies of the module, or a `Sharding`."""

    module: Any
    peers = 1
    """How many ranks in a row work on the same batches."""
    data_group: Any = None
    """The process group of this rank and those that have other batches. `None` stands for all ranks."""
    allows_inference_mode = True

    @abstractmethod
    def in_group(self, group: HostGroup, profiler: Profiler, *, is_profiled: bool) -> AbstractContextManager[None]:
        """Surrounds the entry point. `is_profiled` says that all ranks have a profiler, and may meet for its sake."""

    @abstractmethod
    def training_step(self, step: Callable[[], Any]) -> Any:
        """Run a training step inside whatever spreads the module, and return its result."""

    @abstractmethod
    def pre_backward(self, loss: Tensor) -> None:
        """Prepare for the backward pass of that loss."""

    @abstractmethod
    def exchange_pending(self) -> None:
        """Average the gradients of a window that ends without a backward pass to exchange them in."""

    @abstractmethod
    def share_buffers(self) -> None:
        """Give every rank the first one's buffers, or each would evaluate with running statistics of its own."""

    def end_evaluation_loader(self) -> None:  # noqa: B027 (optional)
        """This rank has no more batches. If the group is `uneven`, others may."""

    @abstractmethod
    def without_shared_state(self, own: State) -> State:
        """Return a later rank's part of a checkpoint, less what the first rank's has for it."""

    def state_dict(self) -> State:
        return {}

    @abstractmethod
    def load_state_dict(self, saved: State) -> None:
        """Take up this rank's part of a checkpoint."""

    def gradient_state(self, parameters: list[Tensor]) -> State | None:
        """Return a checkpoint's entries for their gradients, or `None` if each parameter's `grad` is all there is."""
        return None

    def load_gradient_state(self, parameters: list[Tensor], saved: State) -> bool | None:
        """Return whether `saved` had gradients that fit, or `None` if `gradient_state` does."""
        return None
