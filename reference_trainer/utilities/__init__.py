"""Helpers that programs import from Lightning's `utilities`."""

from typing import Any

import torch

from reference_trainer._base.batches import move_to_device
from reference_trainer._data.combined import CombinedLoader
from reference_trainer.hyperparameters import AttributeDict
from reference_trainer.utilities.grads import grad_norm
from reference_trainer.utilities.rank_zero import rank_zero_info, rank_zero_only, rank_zero_warn

__all__ = [
    "AttributeDict",
    "CombinedLoader",
    "grad_norm",
    "move_data_to_device",
    "rank_zero_info",
    "rank_zero_only",
    "rank_zero_warn",
]


def move_data_to_device(batch: Any, device: torch.device | str) -> Any:
    """The batch with everything that has a `.to()` moved to `device`."""
    return move_to_device(batch, torch.device(device))
