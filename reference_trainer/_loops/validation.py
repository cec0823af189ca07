"""The sanity check and the validations inside `fit`."""

from reference_trainer._base.randomness import isolated_randomness
from reference_trainer._base.states import RunningStage
from reference_trainer._loops.evaluation import EvaluationLoop
from reference_trainer._resume.resume import Resume
from reference_trainer._session import Session
from spec import Stage


class Validation:
    """Runs the evaluation loop for `fit`. A run that cannot validate has no such loop."""

    def __init__(self, session: Session, resume: Resume) -> None:
        self.session = session
        self._resume = resume
        self._loop: EvaluationLoop | None = None

    def take_hooks(self) -> None:
        """Look the hooks up again, or make the loop.

        Call this whenever the hooks are bound anew, or validation may have been turned on.
        """
        if self._loop is not None:
            self._loop.take_hooks()
        elif self.session.loaders.can_validate():
            self._loop = EvaluationLoop(self.session, Stage.VALIDATION, self._resume.request_loader)
            self.session.validation_schedule.enable()

    def sanity_check(self) -> None:
        """Run a few validation batches, and then drop their metrics and undo their random draws."""
        session = self.session
        if self._loop is None or not session.settings.num_sanity_val_steps or self._resume.is_past_sanity_check:
            return
        session.settings.state.stage = RunningStage.SANITY_CHECKING
        with session.metrics.discarding(), isolated_randomness(session.device):
            session.hooks.on_sanity_check_start()
            self._loop.evaluate()
            session.hooks.on_sanity_check_end()

    def load_before_training(self) -> None:
        """Get the loaders for `on_train_start`. A resumed run also gets those that its checkpoint's run had."""
        session = self.session
        resume = self._resume
        if self._loop is None:
            return
        if session.validation_schedule.includes_this_epoch() or (
            resume.had_validation_loaders and not session.loaders.reload_due("val")
        ):
            self._loop.load()
        if resume.made_validation_loaders_early:
            self._loop.forget_loaders()

    def run_if_due(self) -> None:
        """Validate if the schedule says so. Either way, the latest batch then has no validation pending."""
        session = self.session
        position = session.position
        if self._loop is not None and session.validation_schedule.is_due():
            session.settings.state.stage = RunningStage.VALIDATING
            with self._resume.validating():
                if position.window_pending or position.last_batch:  # Inside a window, the gradients are still needed.
                    session.hooks.on_validation_model_zero_grad()
                self._loop.evaluate()
            session.settings.state.stage = RunningStage.TRAINING
            session.validation_schedule.restart_clock()
            session.ranks.agree_on_stopping()
        position.finish_validation()
