"""One call of `fit`, `validate`, `test` or `predict`: what surrounds its loop, and what the loops share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch

from reference_trainer._base.cleanup import noting, on_leaving
from reference_trainer._base.paths import PathLike
from reference_trainer._base.signals import Signals
from reference_trainer._base.states import RunningStage, TrainerFn, TrainerState, TrainerStatus
from reference_trainer._data.sources import LoaderSources
from reference_trainer._data.training import TrainingData
from reference_trainer._dispatch.dispatcher import Dispatcher
from reference_trainer._metrics.logger_set import call_logger, describe_run, open_loggers
from reference_trainer._metrics.objects import make_updatable
from reference_trainer._metrics.store import Collection
from reference_trainer._optim.configuration import TrackedOptimizer
from reference_trainer._resume import checkpoint as contents
from reference_trainer.callbacks import Callback
from reference_trainer.callbacks.monitoring import is_real_fit
from reference_trainer.strategies.strategy import lost_batch
from reference_trainer.trainer.checkpoint_choice import select_checkpoint
from reference_trainer.trainer.components import read_callbacks
from reference_trainer.trainer.preflight import check_run
from spec.model import Stage

if TYPE_CHECKING:
    from reference_trainer._distributed.many_ranks import Agreement
    from reference_trainer.datamodule import DataModule
    from reference_trainer.module import Module
    from reference_trainer.trainer import Trainer

_Result = TypeVar("_Result")

_STAGES: dict[TrainerFn, tuple[Stage, ...]] = {
    TrainerFn.FITTING: (Stage.TRAIN, Stage.VALIDATION),
    TrainerFn.VALIDATING: (Stage.VALIDATION,),
    TrainerFn.TESTING: (Stage.TEST,),
    TrainerFn.PREDICTING: (Stage.PREDICT,),
}


class Run:
    def __init__(
        self,
        trainer: Trainer,
        fn: TrainerFn,
        module: Module,
        datamodule: DataModule | None,
        compiler: Callable[..., Any] | None,
        **loaders: Any,
    ) -> None:
        """`loaders` are what the caller passed, as `train=`, `val=`, `test=` or `predict=`.

        `compiler` is what `torch.compile` had wrapped the module in.
        """
        self.trainer = trainer
        self.fn = fn
        self.stages = _STAGES[fn]
        self.module = module
        self.datamodule = datamodule
        self.device = trainer.strategy.root_device
        self.hooks = Dispatcher(trainer, module, datamodule, self.stages)
        self.sources = LoaderSources(self, loaders)
        self.training_data = TrainingData(self)
        self.training_log = Collection(training=True)
        self.signals = Signals()
        self.agreement: Agreement | None = None
        """Set where there are several ranks."""
        self.modes: list[tuple[torch.nn.Module, bool]] = []
        """During an evaluation, each module with the `training` flag that it had before."""
        self.restore_again: Callable[[], None] | None = None
        """Set by a resumed `fit`, for the state that `on_train_start` may reset."""
        self.validation_due: Callable[[], bool] = lambda: False
        """Whether a validation follows the latest training batch."""
        self._compiler = compiler
        self._tracked: dict[Any, TrackedOptimizer] = {}
        self._teardown_owed = False

    def attach(self) -> None:
        """Point the trainer, its components and the user's objects at this run."""
        trainer = self.trainer
        trainer._run, trainer.hooks = self, self.hooks
        trainer.strategy.connect(self.module, self.hooks)
        self.module.trainer = trainer
        if self.datamodule is not None:
            self.datamodule.trainer, trainer.datamodule = trainer, self.datamodule
        for callback in trainer.callbacks:
            callback._attached_to = self.module
        self.hooks.bind()

    def reclaim(self) -> None:
        """Take the module back from another trainer that one of this run's hooks lent it to."""
        self.attach()
        self.trainer.strategy.setup()

    def execute(self, loop: Callable[[], _Result], ckpt_path: PathLike | None, weights_only: bool | None) -> _Result:
        """Prepare, call `loop`, and clean up however it ends."""
        with self.trainer.strategy._session(self):
            return self._execute(loop, ckpt_path, weights_only)

    def _execute(self, loop: Callable[[], _Result], ckpt_path: PathLike | None, weights_only: bool | None) -> _Result:
        trainer = self.trainer
        stage = RunningStage.TRAINING if self.fn is TrainerFn.FITTING else RunningStage(self.fn)
        state = trainer.state = TrainerState(TrainerStatus.RUNNING, self.fn, stage)
        trainer._metrics.clear()
        trainer._metrics.switch_to(Collection(training=False))
        lender = self.module._trainer
        # Each of these runs, last first, even if one before it fails.
        with ExitStack() as cleanup:
            cleanup.enter_context(self.signals)
            on_leaving(cleanup, trainer.profiler.end_entry_point, self.fn, trainer.default_root_dir)
            cleanup.enter_context(trainer.profiler.profile(f"[Trainer].{self.fn}"))
            if lender and lender is not trainer and lender.state.status is TrainerStatus.RUNNING:
                on_leaving(cleanup, lender._run.reclaim)
            on_leaving(cleanup, self._finalize_loggers, state)
            on_leaving(cleanup, self._finish, state)
            if trainer._detect_anomaly:
                cleanup.enter_context(torch.autograd.set_detect_anomaly(True))
            try:
                trainer.profiler.begin_entry_point(self.fn, trainer.default_root_dir, self.device, trainer.registry)
                self.attach()
                self._configure_callbacks()
                check_run(self)
                self._prepare_data()
                self._teardown_owed = True
                self._prepare(ckpt_path, weights_only)
                if trainer.world_size == 1 and torch.distributed.is_available() and torch.distributed.is_initialized():
                    from reference_trainer._distributed.metrics import kept_local

                    cleanup.enter_context(kept_local(self.module))
                self.signals.can_wait = True
                result = loop()
                if self.fn is TrainerFn.FITTING:
                    self._stop_if_signalled()
                trainer.strategy.teardown()
                if self.fn is TrainerFn.FITTING:
                    self.hooks.on_fit_end()
                if failures := self._teardown():
                    raise noting(failures[0], failures[1:])
            except BaseException as error:
                state.status = TrainerStatus.INTERRUPTED
                if self.agreement is not None:
                    self.agreement.ranks.fail(error)
                noting(error, self._recover(error))
                raise
            self._stop_if_signalled()
        return result

    def _stop_if_signalled(self) -> None:
        """The job will be started again although its loop is over, and must then find nothing left to do."""
        if self.agreement is not None:
            self.agreement.vote_on_stopping()
        if self.signals.received:
            self.stop_for_signal()

    def stop_for_signal(self) -> NoReturn:
        """End the run at this batch boundary, leaving a checkpoint to resume from."""
        trainer = self.trainer
        savers = trainer.checkpoint_callbacks
        if savers and is_real_fit(trainer):
            saver = next((each for each in savers if each.save_last), savers[0])
            path = saver._save_to_resume(trainer)
            with suppress(OSError):  # After SIGHUP, the terminal is gone.
                trainer.print(f"Saved {path}. Pass it as `ckpt_path` to go on.")
        stop = self.signals.as_exit()
        if self.agreement is not None:
            self.agreement.ranks.agreed_exit = stop
        raise stop

    def _recover(self, error: BaseException) -> list[Exception]:
        """Tell every owner, and leave the module fit for another run. Returns what failed on the way."""
        self.restore_modes()
        self.module._untoggle()
        failures = self.hooks.call_all("on_exception", error)
        try:
            self.trainer.strategy.teardown()
        except Exception as failure:  # A device that has failed may not give the weights back.
            failures.append(failure)
        return failures + self._teardown()

    def _configure_callbacks(self) -> None:
        extra = read_callbacks(self.hooks.configure_callbacks(), "What `configure_callbacks` returns")
        if extra:
            replaced = {kind for new in extra for kind in type(new).__mro__} - {Callback}
            kept = [old for old in self.trainer.callbacks if type(old) not in replaced and old not in extra]
            self.trainer._set_callbacks([*kept, *extra])
            self.attach()

    def _prepare_data(self) -> None:
        trainer = self.trainer
        for owner in trainer.registry.hook("prepare_data").owners:
            for host, call in self.hooks.each("prepare_data", owner):
                if not (trainer.local_rank if host.prepare_data_per_node else trainer.global_rank):
                    call()
        if trainer.world_size > 1:
            trainer.strategy.barrier("`prepare_data`")

    def _prepare(self, ckpt_path: PathLike | None, weights_only: bool | None) -> None:
        trainer, hooks, fitting = self.trainer, self.hooks, self.fn is TrainerFn.FITTING
        open_loggers(trainer)
        hooks.setup(self.fn)
        hooks.configure_sharded_model()
        hooks.configure_model()
        if self._compiler is not None:
            steps = [hook.name for hook in trainer.registry.hooks if hook.via_strategy and hook.name.endswith("_step")]
            self.module._compile_calls(self._compiler, ["forward", *filter(hooks.is_overridden, steps)])
        self.attach()  # Those hooks may have added submodules or callbacks, or assigned other hooks.

        ckpt_path = trainer._assigned_ckpt_path if ckpt_path is None else ckpt_path
        checkpoint, path = None, select_checkpoint(trainer, ckpt_path) if trainer.is_global_zero else None
        path = trainer.strategy._from_first_rank("choosing a checkpoint", path)
        trainer._ckpt_path = None if path is None else str(path)
        if path is not None:
            checkpoint = hooks.strategy_load_checkpoint(path, weights_only)
            if fitting:
                contents.require_training_state(self, checkpoint, path)
            contents.restore_user_state(self, checkpoint)
        trainer.strategy.setup()
        if fitting:
            trainer.strategy.setup_optimizers(trainer)
            hooks.on_fit_start()
        describe_run(self)
        if checkpoint is not None:
            contents.restore_precision(self, checkpoint)
            if fitting:
                contents.restore_training_state(self, checkpoint)

    def _teardown(self) -> list[Exception]:
        owed, self._teardown_owed = self._teardown_owed, False
        return self.hooks.call_all("teardown", self.fn) if owed else []

    def _finish(self, state: TrainerState) -> None:
        if state.status is TrainerStatus.RUNNING:
            state.status = TrainerStatus.FINISHED
        state.stage = None
        self.hooks.release()
        if self._compiler is not None:
            self.module._uncompile_calls()
        if self.trainer.data_fetcher is not None:
            self.trainer.data_fetcher._release()
        self.sources.stop_workers()
        if self.fn is not TrainerFn.FITTING:
            make_updatable(self.module)

    def _finalize_loggers(self, state: TrainerState) -> None:
        with ExitStack() as each:
            for logger in reversed(self.trainer.loggers):
                on_leaving(
                    each, call_logger, self.trainer, logger, "finalize", "success" if state.finished else "failed"
                )

    def tracked(self, optimizer: Any) -> TrackedOptimizer:
        """The same stand-in each time, or a compiled step would be compiled again for each batch."""
        if optimizer not in self._tracked:
            self._tracked[optimizer] = TrackedOptimizer(optimizer, self.trainer)
        return self._tracked[optimizer]

    def transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if self.signals.received and not self.trainer.training:  # Training stops after a batch, evaluation before one.
            self.stop_for_signal()
        hooks = self.hooks
        if hooks.only_move:
            return hooks.only_move(batch, self.device)
        changed = hooks.on_before_batch_transfer(hooks.precision_convert_input(batch), dataloader_idx)
        if changed is None and batch is not None:
            raise lost_batch("on_before_batch_transfer")
        return hooks.strategy_batch_to_device(changed, self.device, dataloader_idx)

    def remember_modes(self) -> None:
        self.modes = [(module, module.training) for module in self.module.modules()]

    def restore_modes(self) -> None:
        for module, training in self.modes:
            module.training = training

    def forget_modes(self) -> None:
        self.modes = []

    def send_to_loggers(self, values: Mapping[str, Any], *, step: int | None = None, default_step: int = 0) -> None:
        """Send one row. Without `step`, it goes at a metric named `step`, else at `default_step` with the epoch."""
        if not values:
            return
        trainer = self.trainer
        row = {name: value.item() if isinstance(value, torch.Tensor) else value for name, value in values.items()}
        if step is None and "step" in row:
            step = int(row.pop("step"))
        elif step is None:
            step = default_step
            row.setdefault("epoch", trainer.current_epoch)
        for logger in trainer.loggers:
            call_logger(trainer, logger, "log_metrics", metrics=dict(row), step=step)
            call_logger(trainer, logger, "save")
