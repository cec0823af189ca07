"""The loop of `Trainer.fit`."""

from __future__ import annotations

import math
import time
import warnings
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch

from reference_trainer._base.errors import EndOfData
from reference_trainer._base.randomness import isolated_randomness
from reference_trainer._base.states import RunningStage
from reference_trainer._data.combined import END
from reference_trainer._data.feed import StepIterator
from reference_trainer._loops.evaluation import EvaluationLoop
from reference_trainer._loops.optimization import AutomaticOptimization, ManualOptimization
from reference_trainer._loops.schedulers import Schedulers
from reference_trainer._resume import epoch_start_changes as switches
from reference_trainer._resume import partial_metrics as unfinished
from spec import Owner, Stage

if TYPE_CHECKING:
    from reference_trainer.trainer.entry_point import Run


class FitLoop:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.trainer = trainer = run.trainer
        self.hooks = run.hooks
        self.progress = trainer._progress
        self.bookmarks = trainer._bookmarks
        self.signals = run.signals
        self.agreement = run.agreement
        self.data = run.training_data
        self.logged = run.training_log
        self.logged.self_fed = self.data.self_fed
        self.validation: EvaluationLoop | None = None
        self._built_for: tuple[bool, bool] | None = None
        self._follow_changes()
        self._validated_at = time.monotonic()
        self.schedulers = Schedulers(run)
        run.validation_due = self._validation_due

    def _follow_changes(self) -> None:
        """Hooks may change the callbacks, other hooks, the kind of optimization, and whether to validate."""
        run = self.run
        choices = (run.module.automatic_optimization, self.trainer.limit_val_batches != 0)
        if self.hooks.is_stale():
            run.attach()
        elif choices == self._built_for:
            return
        self._built_for = choices
        self.optimization = (AutomaticOptimization if run.module.automatic_optimization else ManualOptimization)(run)
        if self.validation is not None:
            self.validation.take_hooks()
        elif self.trainer.enable_validation:
            self.validation = EvaluationLoop(run, Stage.VALIDATION)

    def fit(self, *, resumed: bool) -> None:
        trainer, progress = self.trainer, self.progress
        if resumed:
            self._step_epoch_plateau(progress.epoch)
            if trainer.reload_dataloaders_every_n_epochs:
                self.data.forget()  # A loader got for `estimated_stepping_batches` is the one for epoch 0.
        else:
            progress.rewind()
        if not (resumed and (progress.epoch_started or progress.batches or trainer.max_steps != -1)):
            self._sanity_check()
        trainer.state.stage = RunningStage.TRAINING
        if trainer.limit_train_batches == 0:
            return
        self.bookmarks.jump_to_checkpoint()
        self.data.load()
        if self._finished():
            return
        try:
            if self.bookmarks.saved is None:  # A resumed run starts it where the uninterrupted one would.
                self.data.start()
            with torch.enable_grad():
                with self.bookmarks.aside():
                    self._start_training()
                self._epochs()
                self.bookmarks.hold()
                self.hooks.on_train_end()
        finally:
            self.data.stop()
            self.logged.reset()

    def _start_training(self) -> None:
        if self.validation and self._epoch_has_validation():
            self.validation.load()
        self.trainer._metrics.switch_to(self.logged)
        self.hooks.on_train_start()
        if (restore := self.run.restore_again) is not None:
            self.run.restore_again = None
            restore()
        self._follow_changes()
        self._validated_at = time.monotonic()

    def _epochs(self) -> None:
        try:
            while not self._finished():
                if self.signals.received:
                    self.run.stop_for_signal()
                self._epoch()
            return
        except Exception as error:
            if not (self.signals.received and self.signals.killed_workers(error)):
                raise
        self.run.stop_for_signal()

    def _sanity_check(self) -> None:
        if self.validation is None or not self.trainer.num_sanity_val_steps:
            return
        self.trainer.state.stage = RunningStage.SANITY_CHECKING
        restored, measured_after = dict(self.trainer.callback_metrics), dict(self.trainer._metrics.measured_after)
        with isolated_randomness(self.run.device):
            self.hooks.on_sanity_check_start()
            self.validation.evaluate()
            self.hooks.on_sanity_check_end()
        self.trainer._metrics.clear()
        self.trainer.callback_metrics.update(restored)
        self.trainer._metrics.measured_after.update(measured_after)

    def _epoch(self) -> None:
        trainer, progress, data = self.trainer, self.progress, self.data
        if progress.next_epoch is not None:
            progress.rewind()
            self.bookmarks.end_pass()
            trainer._metrics.cut_short = {}
            data.load()
        if not (progress.epoch_started and progress.batches):
            progress.epoch_started = True
            self._announce_epoch_start()
        if data.fetcher is None:
            data.start()
        data.catch_up()
        self._agree()
        self._follow_up()

        if self.logged.self_fed:
            self._self_fed_batches()
        else:
            self._fetched_batches()
        if progress.last_batch:
            self.bookmarks.end_pass()
        else:  # A limit cut the epoch short, and a resumed run will go on from here.
            self.bookmarks.hold()
            trainer._metrics.cut_short = unfinished.gather(self.run)
        data.stop()

        progress.close_epoch()
        trainer._metrics.end_epoch(progress.total_batches)
        self._announce_epoch_end()
        self._step_epoch_plateau(progress.epoch + 1)
        if trainer.loggers:
            self.run.send_to_loggers(self.logged.epoch_row(), default_step=progress.logger_step - 1)
        trainer._metrics.reset_epoch()
        progress.epoch += 1
        self.optimization.end_epoch()
        self._follow_changes()

    def _announce_epoch_start(self) -> None:
        if self.hooks.is_overridden("on_train_epoch_start"):
            self.bookmarks.visit("epoch")
            with switches.noted(self.run):
                self.hooks.on_train_epoch_start()
        else:  # Nothing can draw, save or switch in it.
            self.hooks.on_train_epoch_start()
        self._follow_changes()

    def _announce_epoch_end(self) -> None:
        """Callbacks go before the module as in every hook, except those that watch what it logs in this one."""
        if not any(callback._reads_epoch_metrics for callback in self.trainer.callbacks):
            self.hooks.on_train_epoch_end()
            return
        callbacks, module = (self.hooks.each("on_train_epoch_end", owner) for owner in (Owner.CALLBACK, Owner.MODULE))
        early = [(callback, call) for callback, call in callbacks if not callback._reads_epoch_metrics]
        late = [(callback, call) for callback, call in callbacks if callback._reads_epoch_metrics]
        for _, call in (*early, *module, *late):
            call()

    def _fetched_batches(self) -> None:
        hooks, progress, fetcher = self.hooks, self.progress, self.data.fetcher
        assert fetcher is not None
        transfer = fetcher._transferring(self.run.transfer)
        while not (progress.last_batch or self._must_stop()):
            batch = fetcher._next_or_end()
            if batch is END:
                self._end_unforeseen()
                return
            progress.last_batch = progress.last_batch_pending = fetcher.done
            progress.batch_open = True
            batch = self.logged.batch = transfer(batch, 0)
            batch_idx, closes_window, outputs = progress.batches, self._closes_window(), None
            if batch is None:
                warnings.warn("The training loader gave `None`, which is skipped.", stacklevel=1)
            elif hooks.on_train_batch_start(batch, batch_idx) == -1:
                progress.last_batch = True
                self._count_batch(batch_idx + 1, closes_window=True)
                progress.validation_pending = progress.window_pending = False
                return
            else:
                outputs = self.optimization.run_batch(hooks.strategy_training_step, batch, batch_idx, closes_window)
            self._count_batch(batch_idx + 1, closes_window)
            self._end_batch(outputs, batch, batch_idx, closes_window)

    def _self_fed_batches(self) -> None:
        hooks, progress, data = self.hooks, self.progress, self.data
        assert data.fetcher is not None
        batches = StepIterator(data.fetcher, data.count, 0, indexed=self.trainer.indexed_dataloader_iter)

        def step(iterator: StepIterator, batch_idx: int) -> Any:
            return iterator.feed(hooks.strategy_training_step, batch_idx)

        while not (progress.last_batch or batches.ended or progress.batches >= data.count):
            if self._must_stop():
                return
            self.logged.batch, progress.batch_open = batches, True
            batch_idx, closes_window = batches.fetched, self._closes_window()
            hooks.on_train_batch_start(batches.latest, batch_idx)
            try:
                outputs = self.optimization.run_batch(step, batches, batch_idx, closes_window)
            except EndOfData:
                progress.batch_open = False
                break
            self._count_batch(batches.fetched, closes_window)
            self._end_batch(outputs, batches.latest, batch_idx, closes_window)
        if not progress.last_batch:
            self._end_unforeseen()

    def _closes_window(self) -> bool:
        return self.progress.last_batch or (self.progress.batches + 1) % self.trainer.accumulate_grad_batches == 0

    def _count_batch(self, pulled: int, closes_window: bool) -> None:
        """From here on, a checkpoint resumes after this batch."""
        progress = self.progress
        progress.batches += 1
        progress.total_batches += 1
        progress.pulled, progress.batch_open, progress.last_batch_pending = pulled, False, False
        progress.validation_pending, progress.window_pending = self.validation is not None, closes_window
        if progress.update_pending and self.trainer.lr_scheduler_configs:
            self.schedulers.step("step", progress.updates, plateau=False)
        if progress.last_batch:
            self.schedulers.step("epoch", progress.epoch + 1, plateau=False)

    def _end_batch(self, outputs: Any, batch: Any, batch_idx: int, closes_window: bool) -> None:
        trainer, progress = self.trainer, self.progress
        self.hooks.on_train_batch_end(outputs, batch, batch_idx)
        if trainer.loggers and closes_window and trainer._step_row_due():
            self.run.send_to_loggers(self.logged.take_step_row(), default_step=progress.logger_step)
        if self.agreement is not None:
            self.agreement.vote_on_stopping()
        if self.signals.received:
            self.run.stop_for_signal()
        self._follow_up()

    def _follow_up(self) -> None:
        """What a batch is owed after its own hooks. A checkpoint saved in between leaves it to the resumed run."""
        progress = self.progress
        if progress.validation_pending:
            self._validate_if_due()
        if progress.window_pending:
            updated, progress.window_pending, progress.update_pending = progress.update_pending, False, False
            if updated and self.trainer.lr_scheduler_configs:
                self.schedulers.step("step", progress.updates, plateau=True)
            progress.logger_step += 1

    def _step_epoch_plateau(self, epochs_done: int) -> None:
        if self.progress.plateau_pending:
            self.progress.plateau_pending = False
            self.schedulers.step("epoch", epochs_done, plateau=True)

    def _end_unforeseen(self) -> None:
        """Nobody knew that the previous batch was the last, so do now what a last batch is owed."""
        trainer, progress = self.trainer, self.progress
        self.data.require_batches()
        progress.validation_pending = not (progress.batches and self._validation_due())
        progress.last_batch = True
        if progress.batches % trainer.accumulate_grad_batches:
            self.optimization.apply_pending(progress.batches - 1)
            if progress.update_pending:
                self.schedulers.step("step", progress.updates, plateau=False)
            progress.window_pending = True
        self.schedulers.step("epoch", progress.epoch + 1, plateau=False)
        self._follow_up()

    def _validate_if_due(self) -> None:
        progress = self.progress
        if self.validation is not None and self._validation_due():
            self.trainer.state.stage = RunningStage.VALIDATING
            with self.bookmarks.validating():
                if progress.window_pending or progress.last_batch:
                    self.hooks.on_validation_model_zero_grad()
                self.validation.evaluate()
            self.trainer.state.stage = RunningStage.TRAINING
            self._validated_at = time.monotonic()
            self._agree()
        progress.validation_pending = False

    def _validation_due(self) -> bool:
        trainer, progress = self.trainer, self.progress
        if self.validation is None or not self._epoch_has_validation():
            return False
        if self._stop_granted():
            return True
        if isinstance(trainer.val_check_interval, timedelta):
            is_time = time.monotonic() - self._validated_at >= trainer.val_check_interval.total_seconds()
            return trainer.strategy._on_any_rank("a look at the clock", is_time)
        if self.data.validation_interval == math.inf:
            return progress.last_batch
        elapsed: float = progress.batches
        if trainer.check_val_every_n_epoch is None:
            elapsed = progress.total_batches
        elif progress.last_batch and self.data.sized:
            elapsed = self.data.count  # A loader that ends before its length still gets the validation due there.
        return elapsed > 0 and elapsed % self.data.validation_interval == 0

    def _epoch_has_validation(self) -> bool:
        return (self.progress.epoch + 1) % (self.trainer.check_val_every_n_epoch or 1) == 0

    def _stop_granted(self) -> bool:
        trainer, progress = self.trainer, self.progress
        return (
            (trainer._stop_requests.any if self.agreement is None else self.agreement.should_stop)
            and progress.epoch >= (trainer.min_epochs or 0)
            and progress.global_step >= (trainer.min_steps or 0)
        )

    def _must_stop(self) -> bool:
        trainer = self.trainer
        return 0 <= trainer.max_steps <= self.progress.global_step or (
            trainer._stop_requests.any and self._stop_granted()
        )

    def _agree(self) -> None:
        if self.agreement is not None:
            self.agreement.vote_on_stopping()

    def _finished(self) -> bool:
        self._agree()
        if 0 <= self.trainer.max_epochs <= self.progress.epoch:
            return True
        # A checkpoint from the last step leaves its validation and the end of its epoch to the resumed run.
        return self._must_stop() and not (self.progress.epoch_started and self.progress.batches)
