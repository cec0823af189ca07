"""Prints a module's layers when `fit` starts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from reference_trainer.callbacks.callback import Callback
from reference_trainer.callbacks.layer_table import summarize
from reference_trainer.module import Module

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer


class ModelSummary(Callback):
    """Prints the layers down to `max_depth`: -1 for all of them, and 0 for no summary."""

    def __init__(self, max_depth: int = 1) -> None:
        self._max_depth = max_depth

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        if self._max_depth:
            trainer.print(summarize(pl_module, self._max_depth))
            if trainer.draws_as_lightning:  # Its table reads this once more, and a property may draw a random example.
                _ = pl_module.example_input_array


class RichModelSummary(ModelSummary):
    """The same table, for programs that ask for Lightning's other one."""
