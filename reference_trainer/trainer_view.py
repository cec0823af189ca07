"""What hooks can read from a trainer."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from torch import Tensor

from reference_trainer.states import RunningStage, TrainerState, TrainerStatus

if TYPE_CHECKING:
    from reference_trainer.accelerators import Accelerator
    from reference_trainer.datamodule import DataModule
    from reference_trainer.loggers import Logger
    from reference_trainer.metrics.store import MetricStore
    from reference_trainer.module import Module
    from reference_trainer.progress import Progress
    from reference_trainer.run import Run
    from reference_trainer.strategies import Precision, Strategy


class TrainerView:
    """The read-only properties of `Trainer`, with Lightning's names."""

    state: TrainerState
    strategy: Strategy
    loggers: list[Logger]
    limit_val_batches: int | float
    num_sanity_val_steps: float
    _run: Run
    _progress: Progress
    _metrics: MetricStore
    _loaders: dict[str, Any]
    _batch_counts: dict[str, list[float]]

    global_rank = local_rank = node_rank = 0
    world_size = num_nodes = num_devices = 1
    is_global_zero = True

    @property
    def global_step(self) -> int:
        """Optimizer steps so far. Under manual optimization, every optimizer's steps count."""
        return self._progress.global_step

    @property
    def current_epoch(self) -> int:
        return self._progress.epoch

    @property
    def is_last_batch(self) -> bool:
        return self._progress.last_batch

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        return self._metrics.publish().callback

    @property
    def logged_metrics(self) -> dict[str, Tensor]:
        return self._metrics.publish().logged

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        return {name: float(value) for name, value in self._metrics.publish().progress_bar.items()}

    @property
    def logger(self) -> Logger | None:
        return self.loggers[0] if self.loggers else None

    @property
    def lightning_module(self) -> Module | None:
        return self._run.module if self.state.fn else None

    model = lightning_module

    @property
    def datamodule(self) -> DataModule | None:
        return self._run.datamodule if self.state.fn else None

    @property
    def accelerator(self) -> Accelerator:
        return self.strategy.accelerator

    @property
    def precision_plugin(self) -> Precision:
        return self.strategy.precision_plugin

    @property
    def precision(self) -> str:
        return self.precision_plugin.precision

    @property
    def interrupted(self) -> bool:
        return self.state.status is TrainerStatus.INTERRUPTED

    @property
    def training(self) -> bool:
        return self.state.stage is RunningStage.TRAINING

    @property
    def sanity_checking(self) -> bool:
        return self.state.stage is RunningStage.SANITY_CHECKING

    @property
    def validating(self) -> bool:
        return self.state.stage is RunningStage.VALIDATING

    @property
    def testing(self) -> bool:
        return self.state.stage is RunningStage.TESTING

    @property
    def predicting(self) -> bool:
        return self.state.stage is RunningStage.PREDICTING

    @property
    def evaluating(self) -> bool:
        return self.validating or self.testing

    @property
    def enable_validation(self) -> bool:
        if self.state.fn is None or self.limit_val_batches == 0:
            return False
        return self._run.has_loader("val") and self._run.hooks.is_overridden("validation_step")

    @property
    def train_dataloader(self) -> Any:
        return self._loaders.get("train")

    @property
    def val_dataloaders(self) -> Any:
        return self._loaders.get("val")

    @property
    def test_dataloaders(self) -> Any:
        return self._loaders.get("test")

    @property
    def predict_dataloaders(self) -> Any:
        return self._loaders.get("predict")

    @property
    def num_training_batches(self) -> float:
        return self._batch_counts.get("train", [math.inf])[0]

    @property
    def num_val_batches(self) -> list[float]:
        return self._batch_counts.get("val", [])

    @property
    def num_sanity_val_batches(self) -> list[float]:
        return [min(count, self.num_sanity_val_steps) for count in self.num_val_batches]

    @property
    def num_test_batches(self) -> list[float]:
        return self._batch_counts.get("test", [])

    @property
    def num_predict_batches(self) -> list[float]:
        return self._batch_counts.get("predict", [])
