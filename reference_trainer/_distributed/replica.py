"""Torch's `DistributedDataParallel`, around a module whose step is not its `forward`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


class _Step:
    """Hides the batch, which the wrapper would move to the device a second time."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self.call = call


class Replica(DistributedDataParallel):
    """What `trainer.model` is during `fit`."""

    has_strategys_hook = False
    """Whether the strategy has registered its `ddp_comm_hook`."""

    def __init__(self, module: nn.Module, device: torch.device, settings: dict[str, Any]) -> None:
        super().__init__(module, device_ids=[device.index] if device.type == "cuda" else None, **settings)
        self._trained = {each for each in module.parameters() if each.requires_grad}
        self._frozen = [each for each in module.parameters() if not each.requires_grad]
        self._shares_buffers = self.buffers_are_due()
        self.has_own_gradients = False
        """Whether the latest backward pass left gradients that differ from the other ranks'."""
        self._order: dict[str, None] = {}
        self._order_hooks = [
            each.register_post_accumulate_grad_hook(lambda _, name=name, order=self._order: order.setdefault(name))
            for name, each in module.named_parameters()
            if each.requires_grad
        ]
        self._exchanges = 0

    def _run_ddp_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not (inputs and isinstance(inputs[0], _Step)):
            return super()._run_ddp_forward(*inputs, **kwargs)  # type: ignore[no-untyped-call]
        with self._inside_ddp_forward():
            return inputs[0].call()

    def step(self, call: Callable[[], Any], *, exchange: bool) -> Any:
        """Run a step. The backward pass that follows exchanges gradients, or only adds them up."""
        if self._order_hooks and self._exchanges and self._order:
            self._stop_noting_order()
        elif self._order_hooks:
            self._order.clear()
            self._exchanges += exchange
        if self.module.automatic_optimization:
            self.has_own_gradients = not exchange
        with nullcontext() if exchange else self.no_sync():
            return self(_Step(call))

    def manual_step(self, call: Callable[[], Any]) -> Any:
        """It may have any number of backward passes, each of which is announced by `expect_backward`."""
        self.step(lambda: None, exchange=False)
        self.require_forward_param_sync = True
        return call()

    def expect_backward(self, loss: Tensor) -> None:
        self.has_own_gradients = not self.require_backward_grad_sync
        if self.has_own_gradients:  # The step is inside `no_sync`.
            return
        if self._exchanges and self._order:
            self._stop_noting_order()
        self._exchanges += 1
        self.reducer._rebuild_buckets()  # noqa: SLF001
        self.reducer.prepare_for_backward([loss] if self.find_unused_parameters and not self.static_graph else [])

    def buffers_are_due(self) -> bool:
        """Whether the next step begins by copying the first rank's."""
        return bool(self.will_sync_module_buffers())  # type: ignore[no-untyped-call]

    def share_buffers(self) -> None:
        if self._shares_buffers:
            self._sync_buffers()  # type: ignore[no-untyped-call]

    def replicated_buffers(self) -> list[tuple[str, Tensor]]:
        return [(name, each) for name, each in self.module.named_buffers() if name not in self.parameters_to_ignore]

    def is_outgrown(self, *, look_for_new: bool) -> bool:
        """Whether a parameter has been unfrozen or added, whose gradient this wrapper would not exchange."""
        candidates = self.module.parameters() if look_for_new else self._frozen
        return any(each.requires_grad and each not in self._trained for each in candidates)

    def exchange_pending(self) -> None:
        """Average the gradients of a window that ends without a backward pass to exchange them in."""
        self.has_own_gradients = False
        parameters = [each for each in self.module.parameters() if each.requires_grad]
        users = torch.tensor([each.grad is not None for each in parameters], dtype=torch.int, device=self.device)
        dist.all_reduce(users)
        for parameter, used in zip(parameters, users.tolist(), strict=True):
            if used:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                dist.all_reduce(parameter.grad.div_(dist.get_world_size()))

    def gradient_order(self) -> list[str]:
        """The order in which the first exchange got its gradients, from which torch lays out its buckets."""
        return list(self._order) if self._exchanges else []

    def rehearse(self, order: list[str]) -> None:
        """Have the buckets laid out as before a checkpoint. Among three ranks or more, that decides the rounding."""
        parameters = {name: each for name, each in self.module.named_parameters() if each.requires_grad}
        if self.find_unused_parameters or self.static_graph or sorted(order) != sorted(parameters):
            return
        pending = {each: each.grad for each in parameters.values()}
        self.module.zero_grad()
        self.require_forward_param_sync = False
        self.step(lambda: None, exchange=True)
        touch(parameters[name] for name in order)
        for parameter, gradient in pending.items():
            parameter.grad = gradient

    def go_on(self, *, buffers_due: bool, has_own_gradients: bool) -> None:
        """As the wrapper of a checkpoint's run would have."""
        self.require_forward_param_sync, self.has_own_gradients = buffers_due, has_own_gradients

    def release(self) -> None:
        """Let go of the process group, although a traceback or the program may still hold this object."""
        self._stop_noting_order()
        vars(self).update(process_group=None, reducer=None, logger=None)

    def _stop_noting_order(self) -> None:
        while self._order_hooks:
            self._order_hooks.pop().remove()


def touch(parameters: Iterable[Tensor]) -> None:
    """Let the wrapper see a gradient arrive for each, in that order, without changing any."""
    for parameter in parameters:
        parameter.backward(torch.zeros_like(parameter))


def copy_from_first_rank(tensors: Iterable[Tensor]) -> None:
    if ready := [each.detach() for each in tensors if not nn.parameter.is_lazy(each)]:
        assert dist.group.WORLD is not None
        dist._broadcast_coalesced(dist.group.WORLD, ready, 250 * 2**20, 0)  # noqa: SLF001
