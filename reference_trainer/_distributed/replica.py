"""Torch's `DistributedDataParallel`, around a module whose step is not its `forward`.

Torch exchanges gradients in buckets, which it lays out anew in the order in which the gradients of the first exchange
arrived. Among three ranks or more, that layout decides how the sums are rounded. So a replica notes that order, a
checkpoint keeps it, and a resumed run *rehearses* it, to compute what an unbroken run would have.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


class _Step:
    """A step, as the wrapper's only input. It hides the batch, which the wrapper would move to the device again."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self.call = call


class Replica(DistributedDataParallel):
    """This rank's copy of the module, which is what `trainer.model` is during `fit`."""

    has_strategys_hook = False
    """Whether the strategy has registered its `ddp_comm_hook`."""

    def __init__(self, module: nn.Module, device: torch.device, settings: dict[str, Any]) -> None:
        super().__init__(module, device_ids=[device.index] if device.type == "cuda" else None, **settings)
        self._trained = {parameter for parameter in module.parameters() if parameter.requires_grad}
        self._frozen = [parameter for parameter in module.parameters() if not parameter.requires_grad]
        self._shares_buffers = self.buffers_are_due()
        self.has_own_gradients = False
        """Whether the latest backward pass left gradients that differ from the other ranks'."""
        self._order: dict[str, None] = {}
        """The names of the parameters, in the order in which their gradients have arrived."""
        self._order_hooks = [
            parameter.register_post_accumulate_grad_hook(partial(_note_arrival, self._order, name))
            for name, parameter in module.named_parameters()
            if parameter.requires_grad
        ]
        """These fill `_order`, and are removed once it is known."""
        self._exchanges = 0
        """How many backward passes have been set to exchange gradients. Only whether there has been one matters."""

    def _run_ddp_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """Run a step where torch would call the module's `forward`."""
        if not (inputs and isinstance(inputs[0], _Step)):
            return super()._run_ddp_forward(*inputs, **kwargs)  # type: ignore[no-untyped-call]
        with self._inside_ddp_forward():
            return inputs[0].call()

    def step(self, call: Callable[[], Any], *, exchange: bool) -> Any:
        """Run a step. The backward pass that follows exchanges gradients, or only adds them up."""
        if self._order_hooks and self._knows_order():
            self._stop_noting_order()
        elif self._order_hooks:
            self._order.clear()  # What arrived in a step that only added up is not the order of an exchange.
            self._exchanges += exchange
        if self.module.automatic_optimization:
            self.has_own_gradients = not exchange
        with nullcontext() if exchange else self.no_sync():
            return self(_Step(call))

    def manual_step(self, call: Callable[[], Any]) -> Any:
        """Run a step of manual optimization. `expect_backward` announces each of the backward passes in it."""
        # An empty step has torch do what it does before a forward pass, such as sharing the buffers.
        self.step(lambda: None, exchange=False)
        self.require_forward_param_sync = True
        return call()

    def expect_backward(self, loss: Tensor) -> None:
        """Have the next backward pass of a manual step exchange gradients, as torch does after a forward pass."""
        self.has_own_gradients = not self.require_backward_grad_sync
        if self.has_own_gradients:  # The step is inside `no_sync`.
            return
        if self._knows_order():
            self._stop_noting_order()
        self._exchanges += 1
        self.reducer._rebuild_buckets()  # noqa: SLF001
        self.reducer.prepare_for_backward([loss] if self.find_unused_parameters and not self.static_graph else [])

    def buffers_are_due(self) -> bool:
        """Whether the next step begins by copying the first rank's buffers."""
        return bool(self.will_sync_module_buffers())  # type: ignore[no-untyped-call]

    def share_buffers(self) -> None:
        """Copy the first rank's buffers now, unless the user has turned that off."""
        if self._shares_buffers:
            self._sync_buffers()  # type: ignore[no-untyped-call]

    def replicated_buffers(self) -> list[tuple[str, Tensor]]:
        return [(name, buffer) for name, buffer in self.module.named_buffers() if name not in self.parameters_to_ignore]

    def is_outgrown(self, *, look_for_new: bool) -> bool:
        """Whether a parameter has been unfrozen or added, whose gradient this wrapper would not exchange."""
        candidates = self.module.parameters() if look_for_new else self._frozen
        return any(parameter.requires_grad and parameter not in self._trained for parameter in candidates)

    def exchange_pending(self) -> None:
        """Average the gradients of a window that ends without a backward pass to exchange them in."""
        self.has_own_gradients = False
        parameters = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        rank_counts = torch.tensor(
            [parameter.grad is not None for parameter in parameters], dtype=torch.int, device=self.device
        )
        dist.all_reduce(rank_counts)
        for parameter, ranks_with_gradient in zip(parameters, rank_counts.tolist(), strict=True):
            if not ranks_with_gradient:  # It keeps none, as in a single process.
                continue
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            dist.all_reduce(parameter.grad.div_(dist.get_world_size()))

    def gradient_order(self) -> list[str]:
        """The order in which the first exchange got its gradients, from which torch lays out its buckets."""
        return list(self._order) if self._exchanges else []

    def rehearse(self, order: list[str]) -> None:
        """Have the buckets laid out as before a checkpoint, by an exchange of zeros that arrive in the saved order."""
        parameters = {name: parameter for name, parameter in self.module.named_parameters() if parameter.requires_grad}
        # In the first two cases torch has no use for the order. In the third, it is that of other parameters.
        if self.find_unused_parameters or self.static_graph or sorted(order) != sorted(parameters):
            return
        pending = {parameter: parameter.grad for parameter in parameters.values()}
        self.module.zero_grad()
        self.require_forward_param_sync = False  # The buffers are to stay as they are.
        self.step(lambda: None, exchange=True)
        touch(parameters[name] for name in order)
        for parameter, gradient in pending.items():
            parameter.grad = gradient

    def go_on(self, *, buffers_due: bool, has_own_gradients: bool) -> None:
        """Take up the two facts that the replica of a checkpoint's run would have gone into its next step with."""
        self.require_forward_param_sync = buffers_due
        self.has_own_gradients = has_own_gradients

    def release(self) -> None:
        """Let go of the process group, although a traceback or the program may still hold this object."""
        self._stop_noting_order()
        vars(self).update(process_group=None, reducer=None, logger=None)

    def _knows_order(self) -> bool:
        return bool(self._exchanges and self._order)

    def _stop_noting_order(self) -> None:
        while self._order_hooks:
            self._order_hooks.pop().remove()


def _note_arrival(order: dict[str, None], name: str, parameter: Tensor) -> None:
    order.setdefault(name)


def touch(parameters: Iterable[Tensor]) -> None:
    """Let the wrapper see a gradient arrive for each parameter, in that order, without changing any."""
    for parameter in parameters:
        parameter.backward(torch.zeros_like(parameter))


def copy_from_first_rank(tensors: Iterable[Tensor]) -> None:
    """Give the tensors the values that they have on the first rank."""
    if ready := [tensor.detach() for tensor in tensors if not nn.parameter.is_lazy(tensor)]:
        assert dist.group.WORLD is not None
        dist._broadcast_coalesced(dist.group.WORLD, ready, 250 * 2**20, 0)  # noqa: SLF001
