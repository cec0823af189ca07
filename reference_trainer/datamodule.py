"""The base class of datamodules."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from reference_trainer.data.batches import move_to_device
from spec.interfaces import DataModuleHooks

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer


class DataModule(DataModuleHooks):
    """Loaders and batch transfer, kept apart from the model. Where both override a hook, this one is used."""

    trainer: Trainer | None = None

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return move_to_device(batch, device)

    def __getstate__(self) -> dict[str, Any]:
        # A dataset that refers to its datamodule is pickled for loader workers, and must not take the trainer along.
        return {name: value for name, value in vars(self).items() if name != "trainer"}
