"""Keeps the module in a `Replica` during `fit`, and runs its steps through that."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.position import Position
from reference_trainer._base.settings import Settings
from reference_trainer._base.states import TrainerFn
from reference_trainer._distributed import batch_norm
from reference_trainer._distributed.host_group import HostGroup
from reference_trainer._distributed.parallelism import Parallelism, State
from reference_trainer._distributed.replica import Replica, copy_from_first_rank, touch
from reference_trainer._distributed.window import SHARDED_GRADIENTS, whole_gradients
from reference_trainer.profilers import Profiler


class Wrapping(Parallelism):
    """Gives each rank a whole copy of the module, and averages their gradients.

    `options` are for torch's `DistributedDataParallel`.
    """

    _group: HostGroup

    def __init__(
        self, module: Any, device: torch.device, options: dict[str, Any], settings: Settings, position: Position
    ) -> None:
        self.module = module
        self.replica: Replica | None = None
        self._latest: Replica | None = None
        """It outlives `fit`, for a checkpoint that is saved afterwards."""
        self._device = device
        self._options = options
        self._settings = settings
        self._position = position
        self._is_profiled = False
        self._cleanup = ExitStack()

    @contextmanager
    def in_group(self, group: HostGroup, profiler: Profiler, *, is_profiled: bool) -> Iterator[None]:
        self._group = group
        self._is_profiled = is_profiled
        with self._cleanup:
            self._cleanup.callback(self._unwrap)
            yield

    def setup(self) -> None:
        """Give every rank the first one's weights."""
        if self.replica is not None:
            return
        if self._settings.state.fn is TrainerFn.FITTING and self._is_needed():
            self._wrap()
        else:
            copy_from_first_rank([*self.module.parameters(), *self.module.buffers()])

    def training_step(self, step: Callable[[], Any]) -> Any:
        if self._is_needed():
            self._wrap()
        if (replica := self.replica) is None:
            return step()
        if self._is_profiled and replica.buffers_are_due():
            self._barrier("a profiled step")
        if not self.module.automatic_optimization:
            return replica.manual_step(step)
        closes_window = self._position.closes_window
        has_pending = replica.has_own_gradients
        result = replica.step(step, exchange=closes_window)
        if result is None and closes_window and has_pending:
            self.exchange_pending()
        return result

    def pre_backward(self, loss: Tensor) -> None:
        if (replica := self.replica) is None:
            return
        # Otherwise, waiting for a slower rank would hide in the backward pass's exchange.
        if self._is_profiled and replica.require_backward_grad_sync and self._position.closes_window:
            self._barrier("a profiled backward pass")
        if not self.module.automatic_optimization:
            replica.expect_backward(loss)
        if not replica.has_own_gradients:
            self._group.count_exchange()

    def exchange_pending(self) -> None:
        if self.replica is not None:
            self._barrier("a window that ends without a backward pass")
            self.replica.exchange_pending()

    def share_buffers(self) -> None:
        if self.replica is not None:
            self.replica.share_buffers()

    def without_shared_state(self, own: State) -> State:
        """A later rank's part of a checkpoint: with gradients and buffers only where they differ from the first's."""
        part = dict(own)
        if (replica := self._latest) is not None:
            gradients = part.pop("gradients")
            if replica.has_own_gradients:
                part["gradients"] = [None if grad is None else grad.to("cpu", copy=True) for grad in gradients]
            if not replica.buffers_are_due():
                part["buffers"] = {name: buffer.to("cpu", copy=True) for name, buffer in replica.replicated_buffers()}
        return part

    def state_dict(self) -> State:
        if (replica := self._latest) is None:
            return {}
        return {"gradient_order": replica.gradient_order(), "buffers_due": replica.require_forward_param_sync}

    def load_state_dict(self, saved: State) -> None:
        """Bring the replica into the state that it had when the checkpoint was saved."""
        if self._is_needed():  # The checkpoint has unfrozen parameters.
            self._wrap()
        if (replica := self.replica) is None:
            return
        if self._group.size > 2:
            replica.rehearse(saved.get("gradient_order", []))
        if replica.find_unused_parameters:  # It exchanges only the gradients that it has seen arrive.
            touch(
                parameter
                for parameter in self.module.parameters()
                if parameter.requires_grad and parameter.grad is not None
            )
        has_own_gradients = bool(saved.get("gradients") or saved.get(SHARDED_GRADIENTS))
        replica.go_on(buffers_due=saved.get("buffers_due", True), has_own_gradients=has_own_gradients)
        with torch.no_grad():
            for name, buffer in replica.replicated_buffers():
                if name in saved.get("buffers", ()):
                    buffer.copy_(saved["buffers"][name])

    def load_gradient_state(self, parameters: list[Tensor], saved: State) -> bool | None:
        if SHARDED_GRADIENTS not in saved:
            return None
        wholes = whole_gradients(saved, parameters, self._group.rank, self._group.size)
        if not all(self._group.meet("a checkpoint's gradients", bool(wholes))):
            return False
        for parameter, gradient in zip(parameters, wholes, strict=True):
            parameter.grad = None if gradient is None else gradient.to(parameter.device, parameter.dtype)
        return True

    def _barrier(self, name: str) -> None:
        if not self._group.failed:
            self._group.meet(f"a barrier ({name})")

    def _is_needed(self) -> bool:
        """Whether a replica has to be made: there is none yet, or it lacks a parameter that is now trained."""
        if self.replica is None:  # Torch refuses a module with nothing to train.
            return any(parameter.requires_grad for parameter in self.module.parameters())
        return self.replica.is_outgrown(look_for_new=not self._position.batches)

    def _wrap(self) -> None:
        """Make a replica, in place of the one that there may be."""
        is_plain = self._settings.accumulate_grad_batches == 1 and self.module.automatic_optimization
        if self._options.get("static_graph") and not is_plain:
            raise MisconfigurationException(
                "`static_graph=True` works with neither accumulation nor manual optimization. Leave it out."
            )
        if self.replica is None and self._settings.sync_batchnorm:
            self._cleanup.enter_context(batch_norm.synchronized(self.module))
        self._unwrap()
        self.replica = self._latest = Replica(self.module, self._device, self._options)
        self._group.call_before_closing(self._unwrap)

    def _unwrap(self) -> None:
        if self.replica is not None:
            self.replica.release()
            self.replica = None
            self._group.call_before_closing(None)
