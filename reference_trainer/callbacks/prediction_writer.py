"""Hands predictions to code that stores them."""

from __future__ import annotations

from collections.abc import Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Any

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._dispatch.signatures import takes_dataloader_iter
from reference_trainer.callbacks.callback import Callback
from reference_trainer.module import Module

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer


class WriteInterval(StrEnum):
    BATCH = "batch"
    EPOCH = "epoch"
    BATCH_AND_EPOCH = "batch_and_epoch"

    @property
    def on_batch(self) -> bool:
        return self is not WriteInterval.EPOCH

    @property
    def on_epoch(self) -> bool:
        return self is not WriteInterval.BATCH


class BasePredictionWriter(Callback):
    """Define `write_on_batch_end`, `write_on_epoch_end` or both, as `write_interval` says. Each rank writes its own."""

    def __init__(self, write_interval: str = "batch") -> None:
        if write_interval not in list(WriteInterval):
            known = [interval.value for interval in WriteInterval]
            raise MisconfigurationException(f"`write_interval` must be one of {known}, not {write_interval!r}.")
        self.interval = WriteInterval(write_interval)

    def write_on_batch_end(
        self,
        trainer: Trainer,
        pl_module: Module,
        prediction: Any,
        batch_indices: Sequence[int],
        batch: Any,
        batch_idx: int,
        dataloader_idx: int,
    ) -> None:
        """`batch_indices` are the samples' indices in the dataset."""
        raise NotImplementedError(f"{type(self).__name__} writes each batch, so it needs `write_on_batch_end`.")

    def write_on_epoch_end(
        self, trainer: Trainer, pl_module: Module, predictions: Sequence[Any], batch_indices: Sequence[Any]
    ) -> None:
        """`predictions` are as `predict` returns them. `batch_indices` has a list of batches for each loader."""
        raise NotImplementedError(f"{type(self).__name__} writes the epoch, so it needs `write_on_epoch_end`.")

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        if stage == "predict" and takes_dataloader_iter(pl_module.predict_step):
            raise MisconfigurationException(
                f"{type(self).__name__} cannot tell which samples a `predict_step` that takes `dataloader_iter` has "
                "used. Let the step take a batch, or write in the step."
            )

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self.interval.on_batch:
            indices = trainer.predict_loop.current_batch_indices
            self.write_on_batch_end(trainer, pl_module, outputs, indices, batch, batch_idx, dataloader_idx)

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        if self.interval.on_epoch:
            so_far = trainer.predict_loop
            self.write_on_epoch_end(trainer, pl_module, so_far.predictions, so_far.epoch_batch_indices)
