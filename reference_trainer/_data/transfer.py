"""Takes one batch through the transfer hooks."""

from collections.abc import Callable
from typing import Any

import torch

from reference_trainer._base.batches import move_to_device
from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._dispatch.dispatcher import Dispatcher

Transfer = Callable[[Any, int], Any]


class BatchTransfer:
    def __init__(self, hooks: Dispatcher, device: torch.device) -> None:
        self.device = device
        self._hooks = hooks
        self._only_move: Callable[..., Any] | None = None

    def take_hooks(self) -> None:
        """See whether a plain move can stand in for the hooks. Call this whenever they are bound anew."""
        called = ("precision.convert_input", "on_before_batch_transfer", "strategy.batch_to_device")
        self._only_move = self._hooks.skipping(called, move_to_device, worker="transfer_batch_to_device")

    @property
    def calls_hooks(self) -> bool:
        return self._only_move is None

    def run(self, batch: Any, dataloader_idx: int) -> Any:
        """Return the batch on the device, as the transfer hooks leave it."""
        if self._only_move:
            return self._only_move(batch, self.device)
        hooks = self._hooks
        changed = hooks.on_before_batch_transfer(hooks.precision_convert_input(batch), dataloader_idx)
        if changed is None and batch is not None:
            raise lost_batch("on_before_batch_transfer")
        return hooks.strategy_batch_to_device(changed, self.device, dataloader_idx)


def lost_batch(hook_name: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"`{hook_name}` returned `None`, which would drop the batch. End it with `return batch`."
    )
