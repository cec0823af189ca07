"""What hooks can read from a trainer."""

from __future__ import annotations

import math
import signal
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from reference_trainer._base.eval_modes import EvalModes
from reference_trainer._base.paths import PathLike
from reference_trainer._base.position import Position
from reference_trainer._base.randomness import SetupDraws
from reference_trainer._base.refusals import missing_attribute
from reference_trainer._base.settings import Settings
from reference_trainer._base.states import RunningStage, TrainerStatus
from reference_trainer._base.stop_requests import StopRequests
from reference_trainer._data.fetcher import DataFetcher
from reference_trainer._data.sources import LatestLoaders
from reference_trainer._dispatch.dispatcher import Dispatcher
from reference_trainer._metrics.store import MetricStore
from reference_trainer._session import Session
from reference_trainer.accelerators import Accelerator
from reference_trainer.callbacks import Callback, Checkpoint, EarlyStopping, ProgressBar
from reference_trainer.loggers import Logger
from reference_trainer.module import Module
from reference_trainer.strategies import Precision, Strategy
from reference_trainer.trainer.checkpoint_choice import CheckpointChoice
from reference_trainer.trainer.components import Savers


@dataclass
class AcrossCalls:
    """What a trainer keeps from one call to the next."""

    stop_requests: StopRequests
    detect_anomaly: bool
    position: Position = field(default_factory=Position)
    eval_modes: EvalModes = field(default_factory=EvalModes)
    loaders: LatestLoaders = field(default_factory=LatestLoaders)
    savers: Savers = field(default_factory=Savers)
    checkpoint: CheckpointChoice = field(default_factory=CheckpointChoice)
    setup_draws: SetupDraws = field(default_factory=SetupDraws)

    def __post_init__(self) -> None:
        self.metrics = MetricStore(self.position)


class _InStage:
    """Whether the trainer is in a stage. Assigning `True` enters it, and `False` leaves it."""

    def __init__(self, stage: RunningStage) -> None:
        self._stage = stage

    def __get__(self, trainer: Settings | None, owner: type) -> bool:
        return trainer is not None and trainer.state.stage is self._stage

    def __set__(self, trainer: Settings, is_in_stage: bool) -> None:
        if is_in_stage or trainer.state.stage is self._stage:
            trainer.state.stage = self._stage if is_in_stage else None


class TrainerView(Settings):
    """The properties of `Trainer`, with Lightning's names."""

    strategy: Strategy
    loggers: list[Logger]
    callbacks: list[Callback]
    default_root_dir: str
    barebones = False
    _across_calls: AcrossCalls
    _session: Session
    """That of the current or latest call."""

    fit_loop = missing_attribute("fit_loop", "Use the trainer's own attributes, such as `max_epochs`.")
    validate_loop = missing_attribute("validate_loop", "Use the trainer's own attributes, such as `num_val_batches`.")
    test_loop = missing_attribute("test_loop", "Use the trainer's own attributes, such as `num_test_batches`.")
    _accelerator_connector = missing_attribute("_accelerator_connector", "Use `strategy`.")
    _callback_connector = missing_attribute("_callback_connector", "Use `callbacks`.")
    _checkpoint_connector = missing_attribute("_checkpoint_connector", "Use `save_checkpoint` and `ckpt_path`.")
    _data_connector = missing_attribute("_data_connector", "Use `train_dataloader` and its like.")
    _logger_connector = missing_attribute("_logger_connector", "Use `callback_metrics` and `loggers`.")
    _results = missing_attribute("_results", "Use `callback_metrics`.")
    _signal_connector = missing_attribute("_signal_connector", "A signal saves a checkpoint and ends the run.")

    @property
    def ckpt_path(self) -> str | None:
        """The checkpoint that the latest entry point loaded. Assign one for every later call that is given none."""
        return self._across_calls.checkpoint.path

    @ckpt_path.setter
    def ckpt_path(self, path: PathLike | None) -> None:
        self._across_calls.checkpoint.assign(path)

    @property
    def should_stop(self) -> bool:
        """Set this to end `fit` after the current batch, once `min_epochs` and `min_steps` are met."""
        return self._across_calls.stop_requests.any

    @should_stop.setter
    def should_stop(self, wanted: bool) -> None:
        self._across_calls.stop_requests.assign(bool(wanted))

    @property
    def global_step(self) -> int:
        """Optimizer steps so far. Under manual optimization, every optimizer's steps count."""
        return self._across_calls.position.global_step

    @property
    def current_epoch(self) -> int:
        return self._across_calls.position.epoch

    @property
    def is_last_batch(self) -> bool:
        return self._across_calls.position.last_batch

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        return self._across_calls.metrics.publish().callback

    @property
    def logged_metrics(self) -> dict[str, Tensor]:
        return self._across_calls.metrics.publish().logged

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        return {name: float(value) for name, value in self._across_calls.metrics.publish().progress_bar.items()}

    @property
    def logger(self) -> Logger | None:
        return self.loggers[0] if self.loggers else None

    @logger.setter
    def logger(self, logger: Logger | None) -> None:
        self.loggers = [logger] if logger else []

    if not TYPE_CHECKING:  # It would hide a misspelt attribute from mypy.

        def __setattr__(self, name, value):
            """A property would slow down each step's look at `loggers`."""
            super().__setattr__(name, [] if name == "loggers" and value is None else value)

    @property
    def log_dir(self) -> str:
        """The first logger's folder, else `default_root_dir`."""
        logger = self.logger
        return (logger and (getattr(logger, "log_dir", None) or logger.save_dir)) or self.default_root_dir

    @property
    def checkpoint_callbacks(self) -> list[Checkpoint]:
        """In the order that they were given in, which may not be the one that they run in."""
        return self._across_calls.savers.among(self.callbacks)

    @property
    def checkpoint_callback(self) -> Any:
        """The first of those, which is usually a `ModelCheckpoint`, or `None`."""
        return next(iter(self.checkpoint_callbacks), None)

    @property
    def early_stopping_callbacks(self) -> list[EarlyStopping]:
        return [each for each in self.callbacks if isinstance(each, EarlyStopping)]

    @property
    def early_stopping_callback(self) -> EarlyStopping | None:
        return next(iter(self.early_stopping_callbacks), None)

    @property
    def progress_bar_callback(self) -> ProgressBar | None:
        return next((each for each in self.callbacks if isinstance(each, ProgressBar)), None)

    @property
    def lightning_module(self) -> Module | None:
        return getattr(self.strategy, "lightning_module", None)

    @property
    def model(self) -> nn.Module | None:
        """The module or, during a `fit` on several ranks, the `DistributedDataParallel` around it."""
        return None if self.lightning_module is None else self.strategy.model

    @property
    def global_rank(self) -> int:
        return self.strategy.global_rank

    @property
    def local_rank(self) -> int:
        return self.strategy.local_rank

    @property
    def node_rank(self) -> int:
        return self.strategy.node_rank

    @property
    def is_global_zero(self) -> bool:
        return self.strategy.is_global_zero

    @property
    def world_size(self) -> int:
        return self.strategy.world_size

    @property
    def num_nodes(self) -> int:
        return self.strategy.num_nodes

    @property
    def num_devices(self) -> int:
        return len(self.strategy.parallel_devices)

    @property
    def device_ids(self) -> list[int]:
        return [at if each.index is None else each.index for at, each in enumerate(self.strategy.parallel_devices)]

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int] | None:
        """For a `DistributedSampler` of your own, on several ranks."""
        return self.strategy.distributed_sampler_kwargs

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
    def scaler(self) -> Any:
        """The `GradScaler` of `16-mixed`, else `None`."""
        return getattr(self.precision_plugin, "scaler", None)

    @property
    def interrupted(self) -> bool:
        return self.state.status is TrainerStatus.INTERRUPTED

    @property
    def received_sigterm(self) -> bool:
        return self.state.fn is not None and self._session.signals.received == signal.SIGTERM

    training = _InStage(RunningStage.TRAINING)
    sanity_checking = _InStage(RunningStage.SANITY_CHECKING)
    validating = _InStage(RunningStage.VALIDATING)
    testing = _InStage(RunningStage.TESTING)
    predicting = _InStage(RunningStage.PREDICTING)

    @property
    def evaluating(self) -> bool:
        return self.validating or self.testing

    @property
    def enable_validation(self) -> bool:
        return self.state.fn is not None and self._session.loaders.can_validate()

    @property
    def val_check_batch(self) -> float | None:
        """After how many training batches each validation is due. `None` under a duration, and before `fit`."""
        return self._session.validation_schedule.batches_between if self.state.fn == "fit" else None

    @val_check_batch.setter
    def val_check_batch(self, batches: float) -> None:
        raise AttributeError("`Trainer.val_check_batch` cannot be assigned. Assign `val_check_interval`.")

    @property
    def hooks(self) -> Dispatcher:
        return self._session.hooks

    @property
    def data_fetcher(self) -> DataFetcher | None:
        return self._across_calls.loaders.fetcher

    @property
    def train_dataloader(self) -> Any:
        return self._across_calls.loaders.given.get("train")

    @property
    def val_dataloaders(self) -> Any:
        return self._across_calls.loaders.given.get("val")

    @property
    def test_dataloaders(self) -> Any:
        return self._across_calls.loaders.given.get("test")

    @property
    def predict_dataloaders(self) -> Any:
        return self._across_calls.loaders.given.get("predict")

    @property
    def num_training_batches(self) -> float:
        return self._across_calls.loaders.counts.get("train", [math.inf])[0]

    @property
    def num_val_batches(self) -> list[float]:
        return self._across_calls.loaders.member_counts.get("val", [])

    @property
    def num_sanity_val_batches(self) -> list[float]:
        counts = self.num_val_batches if self.state.fn == "fit" else []
        return [min(count, self.num_sanity_val_steps) for count in counts]

    @property
    def num_test_batches(self) -> list[float]:
        return self._across_calls.loaders.member_counts.get("test", [])

    @property
    def num_predict_batches(self) -> list[float]:
        return self._across_calls.loaders.member_counts.get("predict", [])
