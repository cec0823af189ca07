"""The sanity check and the validations inside `fit`."""

from reference_trainer._base.randomness import isolated_randomness
from reference_trainer._base.states import RunningStage
from reference_trainer._loops.evaluation import EvaluationLoop
from reference_trainer._resume.resume import Resume
from reference_trainer._session import Session
from spec import Stage


class Validation:
    def __init__(self, session: Session, resume: Resume) -> None:
        self.session = session
        self._resume = resume
        self._loop: EvaluationLoop | None = None

    def take_hooks(self) -> None:
        """Call this whenever the hooks are bound anew, or validation may have been turned on."""
        if self._loop is not None:
            self._loop.take_hooks()
        elif self.session.loaders.can_validate():
            self._loop = EvaluationLoop(self.session, Stage.VALIDATION, self._resume.request_loader)
            self.session.validation_schedule.enable()

    def sanity_check(self) -> None:
        s = self.session
        if self._loop is None or not s.settings.num_sanity_val_steps or self._resume.is_past_sanity_check:
            return
        s.settings.state.stage = RunningStage.SANITY_CHECKING
        with s.metrics.discarding(), isolated_randomness(s.device):
            s.hooks.on_sanity_check_start()
            self._loop.evaluate()
            s.hooks.on_sanity_check_end()

    def load_before_training(self) -> None:
        """Get the loaders for `on_train_start`. A resumed run also gets those that its checkpoint's run had."""
        s, resume = self.session, self._resume
        if self._loop is None:
            return
        if s.validation_schedule.includes_this_epoch() or (
            resume.had_validation_loaders and not s.loaders.reload_due("val")
        ):
            self._loop.load()
        if resume.made_validation_loaders_early:
            self._loop.forget_loaders()

    def run_if_due(self) -> None:
        s, at = self.session, self.session.position
        if self._loop is not None and s.validation_schedule.is_due():
            s.settings.state.stage = RunningStage.VALIDATING
            with self._resume.validating():
                if at.window_pending or at.last_batch:
                    s.hooks.on_validation_model_zero_grad()
                self._loop.evaluate()
            s.settings.state.stage = RunningStage.TRAINING
            s.validation_schedule.restart_clock()
            s.ranks.agree_on_stopping()
        at.finish_validation()
