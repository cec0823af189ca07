"""The loop of `Trainer.fit`."""

import math
import warnings

import torch

from reference_trainer._base.errors import PossibleUserWarning
from reference_trainer._base.position import Phase
from reference_trainer._base.states import RunningStage
from reference_trainer._data.combined import END
from reference_trainer._loops.batch_sources import ABANDONED, FetchedBatches, StepPulledBatches
from reference_trainer._loops.optimization import AutomaticOptimization, ManualOptimization, NoOptimization
from reference_trainer._loops.schedulers import Schedulers
from reference_trainer._loops.validation import Validation
from reference_trainer._resume.resume import Resume
from reference_trainer._session import Session


class FitLoop:
    """Trains epoch after epoch, until `Stopping` says that it is enough.

    `Position` has the diagram of its states. On a first reading, pass over the calls of `resume` and `session.ranks`:
    they do nothing of note in a fresh run on one process.
    """

    optimization: AutomaticOptimization | ManualOptimization

    def __init__(self, session: Session, resume: Resume) -> None:
        self.session = session
        self.resume = resume
        self.schedulers = Schedulers(session)
        session.training_log.set_takes_iterator(session.training_data.step_takes_iterator())
        self.validation = Validation(session, resume)
        self._automatic_class: type[AutomaticOptimization | NoOptimization] = AutomaticOptimization
        self._built_for: tuple[bool, bool] | None = None
        """Whether optimization was automatic, and whether validation was on, when `optimization` was made."""
        self._follow_changes()

    def run(self) -> None:
        """Run the sanity check, and then everything from `on_train_start` to `on_train_end`."""
        session = self.session
        resume = self.resume
        self.schedulers.after_epoch()  # A checkpoint from an epoch's end leaves this to do.
        self.validation.sanity_check()
        session.settings.state.stage = RunningStage.TRAINING
        if session.settings.limit_train_batches == 0:
            return
        resume.restore_random_state()
        self._load_data()
        if session.stopping.fit_is_over():
            return
        self._warn_of_eval_mode()
        try:
            with torch.enable_grad():
                with resume.train_start():
                    self.validation.load_before_training()
                    session.metrics.switch_to(session.training_log)
                    session.hooks.on_train_start()
                self._follow_changes()
                session.validation_schedule.restart_clock()
                with session.signals.stopping_on_casualties():
                    while not session.stopping.fit_is_over():
                        session.signals.stop_if_received()
                        self._run_epoch()
                resume.end_training()
                session.hooks.on_train_end()
        finally:
            session.training_data.stop()
        session.training_log.reset()  # After a failure, a checkpoint that `on_exception` saves still needs it.

    def run_forward(self) -> None:
        """Run one epoch of a trial, in which automatic optimization makes no backward pass and no update."""
        session = self.session
        self._automatic_class = NoOptimization
        self._built_for = None
        session.settings.state.stage = RunningStage.TRAINING
        self._load_data()
        self._follow_changes()
        session.metrics.switch_to(session.training_log)
        with torch.enable_grad():  # A step may take gradients of its own.
            self._run_epoch()

    def _run_epoch(self) -> None:
        """Run one epoch, or what a checkpoint has left of one."""
        session = self.session
        resume = self.resume
        position = session.position
        earlier_feed = session.training_data.feed
        if position.phase is Phase.EPOCH_ENDED:
            position.next_epoch()
            resume.next_epoch()
            self._load_data()
        if position.open_epoch():  # An epoch that is resumed partway has had its start hook.
            resume.before_epoch_start()
            session.hooks.on_train_epoch_start()
            has_reloaded = session.training_data.feed is not earlier_feed
            if has_reloaded or "on_train_epoch_start" in session.hooks.replaced:  # Else no hook has run.
                self._follow_changes()
        if session.loaders.is_outdated("train"):  # A hook has changed the batch size.
            session.training_data.stop()
            self._load_data()

        # Only under automatic optimization is it known at which batch `max_steps` will be reached.
        lookahead_limit = math.inf
        if session.module.automatic_optimization:
            lookahead_limit = session.stopping.last_reachable_batch()
        chain = resume.open_pass(lookahead_limit)
        session.ranks.agree_on_stopping()
        if session.training_log.takes_iterator:
            self._run_batches(StepPulledBatches(session, chain, self.optimization))
        else:
            self._run_batches(FetchedBatches(session, chain, self.optimization))
        resume.end_pass()
        session.training_data.stop()

        position.close_epoch()
        session.metrics.end_epoch()
        session.hooks.on_train_epoch_end()
        self.schedulers.after_epoch()
        if session.settings.loggers:
            session.loggers.send_epoch_row(session.training_log)
        session.metrics.reset_epoch()
        position.count_epoch()
        self.optimization.end_epoch()
        self._follow_changes()

    def _run_batches(self, source: FetchedBatches | StepPulledBatches) -> None:
        """Train on batches until the data ends, or a limit, a stop request or a hook ends the epoch."""
        session = self.session
        # Locals, because every step would pay for looking these up.
        position = session.position
        settings = session.settings
        hooks = session.hooks
        stopping = session.stopping
        ranks = session.ranks
        while True:
            # What is pending from the latest batch comes first, because a checkpoint can leave it to a resumed run.
            if position.validation_pending:
                has_just_ended = not source.sees_end and source.is_spent()
                if has_just_ended and position.is_inside_window(settings.accumulate_grad_batches):
                    self._finish_unannounced_end()  # Validate the weights that have the last batches in them.
                self.validation.run_if_due()
            if position.update_pending and settings.lr_scheduler_configs:
                self.schedulers.after_validation()
            if position.window_pending:
                position.finish_window()
            if position.last_batch or (stopping.is_due() and not source.is_spent()):
                return

            batch = source.fetch()
            if batch is END:
                self._finish_unannounced_end()
                continue
            position.open_batch(source.sees_end and source.batches.done, settings.accumulate_grad_batches)
            outputs = source.train_on(batch)  # The transfer, the batch start hook, the step and the update.
            if outputs is END:
                self._finish_unannounced_end()
                continue
            if outputs is ABANDONED:
                position.abandon_epoch()
                self.schedulers.after_batch()
                return
            position.close_batch(source.pulled, source.updated, session.validation_schedule.is_enabled)

            if settings.lr_scheduler_configs:
                self.schedulers.after_batch()
            hooks.on_train_batch_end(outputs, source.batch, source.index)
            if settings.loggers and position.closes_window and session.loggers.step_row_due():
                session.loggers.send_step_row(session.training_log)
            ranks.stop_if_signalled()

    def _finish_unannounced_end(self) -> None:
        """Do what follows an epoch's last batch, when it turns out only afterwards to have been the last."""
        session = self.session
        position = session.position
        session.training_data.require_batches()
        was_validated = (
            position.batches > 0 and not position.validation_pending and session.validation_schedule.is_due()
        )
        is_inside_window = position.is_inside_window(session.settings.accumulate_grad_batches)
        position.end_data(may_validate=not was_validated)
        if is_inside_window:
            self.optimization.apply_pending(position.batches - 1)
        self.schedulers.after_batch()
        if position.window_pending and session.loggers.step_row_due():
            session.loggers.send_step_row(session.training_log)

    def _warn_of_eval_mode(self) -> None:
        """Warn if any part of the module is in eval mode.

        Pretrained models are often loaded in eval mode, and would then train without dropout, unnoticed.
        """
        names = [name for name, layer in self.session.module.named_modules() if not layer.training]
        if names:
            warnings.warn(
                f"Training starts with {len(names)} module(s) in eval mode, such as {names[0] or 'the whole'!r}, and "
                "leaves them so. Call `.train()` on those that are not meant to be.",
                PossibleUserWarning,
                stacklevel=1,
            )

    def _load_data(self) -> None:
        """Get the training loader if it is missing or due a reload, and plan the epoch's validations."""
        session = self.session
        schedule = session.validation_schedule
        session.training_data.load(self.resume.request_loader)
        schedule.plan_epoch(schedule.is_enabled and session.loaders.can_validate())

    def _follow_changes(self) -> None:
        """Bind the hooks and choose the optimization anew, if anything that they depend on has changed.

        Hooks may change the callbacks, other hooks, the kind of optimization, and whether to validate.
        """
        session = self.session
        choices = (session.module.automatic_optimization, session.settings.limit_val_batches != 0)
        if session.hooks.is_stale():
            session.attach()
        elif choices == self._built_for:
            return
        self._built_for = choices
        if session.module.automatic_optimization:
            self.optimization = self._automatic_class(session)
        else:
            self.optimization = ManualOptimization(session)
        self.validation.take_hooks()
