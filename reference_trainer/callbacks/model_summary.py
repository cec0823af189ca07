"""Prints a module's layers when `fit` starts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer.callbacks import layer_table
from reference_trainer.callbacks.callback import Callback
from reference_trainer.module import Module

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer


class ModelSummary(Callback):
    """Prints the layers down to `max_depth`: -1 for all of them, and 0 for no summary.

    A subclass can override `summarize`, which then gets `summarize_kwargs` too.
    """

    _summarize_kwargs: Mapping[str, Any] = {}

    def __init__(self, max_depth: int = 1, **summarize_kwargs: Any) -> None:
        if summarize_kwargs and self.summarize is _PLAIN_TABLE:
            raise MisconfigurationException(
                f"`{type(self).__name__}` prints a plain table, which has no {sorted(summarize_kwargs)}. Leave them "
                "out, or override `summarize`."
            )
        self._max_depth = max_depth
        self._summarize_kwargs = summarize_kwargs

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        if not self._max_depth:
            return
        table = layer_table.ModelSummary(pl_module, self._max_depth, counts_flops=self.summarize is not _PLAIN_TABLE)
        if trainer.draws_as_lightning:  # Its table reads this once more, and a property may draw a random example.
            _ = pl_module.example_input_array
        if trainer.is_global_zero:
            self.summarize(
                table.columns(),
                table.total_parameters,
                table.trainable_parameters,
                table.model_size,
                table.total_training_modes,
                total_flops=table.total_flops,
                **self._summarize_kwargs,
            )

    @staticmethod
    def summarize(
        summary_data: list[tuple[str, list[str]]],
        total_parameters: int,
        trainable_parameters: int,
        model_size: float,
        total_training_modes: dict[str, int],
        total_flops: int,
        **summarize_kwargs: Any,
    ) -> None:
        """Print the table. `summary_data` has each column's heading and cells."""
        print(layer_table.as_text(summary_data, total_parameters, trainable_parameters, model_size))


_PLAIN_TABLE = ModelSummary.summarize


class RichModelSummary(ModelSummary):
    """The same table, for programs that ask for Lightning's other one."""
