"""What surrounds the loop of `fit`, `validate`, `test` or `predict`: setting up, and cleaning up however it ends."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from reference_trainer._base.cleanup import noting, on_leaving
from reference_trainer._base.foreign import lightning_modules_in
from reference_trainer._base.paths import name_of
from reference_trainer._base.states import RunningStage, TrainerFn, TrainerState, TrainerStatus
from reference_trainer._checkpoint_io.background import finish_writes
from reference_trainer._dispatch import patches
from reference_trainer._dispatch.signatures import takes_arguments
from reference_trainer._distributed.metrics import kept_local
from reference_trainer._metrics.objects import make_updatable
from reference_trainer._metrics.store import Collection
from reference_trainer._resume import checkpoint as checkpoints
from reference_trainer._resume.job import Job
from reference_trainer._resume.resume import Resume
from reference_trainer._session import Session
from reference_trainer.callbacks import Callback, Checkpoint, ModelCheckpoint, ProgressBar
from reference_trainer.module import Module, announce_device, attached_trainer, session_of
from reference_trainer.trainer.checkpoint_choice import CheckpointPath
from reference_trainer.trainer.cluster import refuse_lone_fit, tear_down_environment
from reference_trainer.trainer.components import read_callbacks
from reference_trainer.trainer.idle_overrides import check_overrides
from reference_trainer.trainer.last_checkpoint import refuse_other_experiment
from reference_trainer.trainer.logger_setup import describe_run, open_loggers
from reference_trainer.trainer.preflight import check_run
from reference_trainer.trainer.requeueing.call import Unqueued
from reference_trainer.trainer.requeueing.choice import call_in_queue
from reference_trainer.trainer.sessions import saver_for_resuming
from reference_trainer.trainer.view import AcrossCalls

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer

_Result = TypeVar("_Result")
_CALLS_OF_THE_TRAINER = ("log", "log_dict", "manual_backward", "optimizers", "toggle_optimizer", "untoggle_optimizer")


class EntryPoint:
    def __init__(
        self,
        trainer: Trainer,
        across_calls: AcrossCalls,
        session: Session,
        resume: Resume,
        compiler: Callable[..., Any] | None,
    ) -> None:
        """`compiler` is what `torch.compile` had wrapped the module in."""
        self.trainer = trainer
        self.session = session
        self.resume = resume
        self._across_calls = across_calls
        self._compiler = compiler
        self._needs_teardown = False
        self._is_restart = False
        self._queue = Unqueued()
        self._is_lent = False
        """Whether the module is in the middle of another trainer's call, one of whose hooks has made this call."""

    def execute(
        self, loop: Callable[[], _Result], ckpt_path: CheckpointPath, weights_only: bool | None, is_search: bool = False
    ) -> _Result:
        """A `Tuner`'s search has no callbacks that save, and is no job: its `fit` neither starts nor ends."""
        trainer, s = self.trainer, self.session
        fitting = s.fn is TrainerFn.FITTING
        is_job = fitting and not is_search
        if is_job:
            refuse_lone_fit(trainer.strategy)
        self._queue = call_in_queue(trainer, s, self.resume, is_search=is_search)
        # Each of these runs, last first, even if one before it fails.
        with s.ranks.joined(), self._queue.attended(), ExitStack() as cleanup:
            stage = RunningStage.TRAINING if fitting else RunningStage(s.fn)
            state = trainer.state = TrainerState(TrainerStatus.RUNNING, s.fn, stage)
            s.metrics.clear()
            s.metrics.switch_to(Collection(training=False))
            cleanup.enter_context(s.signals)
            on_leaving(cleanup, tear_down_environment, trainer.strategy)
            on_leaving(cleanup, s.profiler.end_entry_point, s.fn, trainer.default_root_dir)
            cleanup.enter_context(s.profiler.profile(f"[Trainer].{s.fn}"))
            lender = attached_trainer(s.module)
            if lender and lender is not trainer and lender.state.status is TrainerStatus.RUNNING:
                self._is_lent = True
                on_leaving(cleanup, _give_module_back, lender)
            on_leaving(cleanup, self._finalize_loggers, state)
            on_leaving(cleanup, self._finish, state)
            on_leaving(cleanup, finish_writes, trainer.strategy.checkpoint_io)  # The last hooks may save too.
            if self._across_calls.detect_anomaly:
                cleanup.enter_context(torch.autograd.set_detect_anomaly(True))
            try:
                s.profiler.begin_entry_point(s.fn, trainer.default_root_dir, s.device, trainer.registry)
                s.attach()
                self._configure_callbacks()
                if is_search:
                    trainer.callbacks = [each for each in trainer.callbacks if not isinstance(each, Checkpoint)]
                    s.attach()
                check_run(s)
                check_overrides(trainer, s)
                self._prepare_data()
                self._needs_teardown = True
                self._prepare(ckpt_path, weights_only, is_job=is_job)
                if s.ranks.size == 1:
                    cleanup.enter_context(kept_local(s.module))
                s.signals.wait_for_boundaries()
                result = loop()
                if is_job:
                    self._end_job()
                trainer.strategy.teardown()
                if is_job:
                    s.hooks.on_fit_end()
                if failures := self._teardown():
                    raise noting(failures[0], failures[1:])
            except BaseException as error:
                state.status = TrainerStatus.INTERRUPTED
                s.ranks.fail(error)
                noting(error, self._recover(error))
                raise
            s.ranks.stop_if_signalled()
        return result

    def _end_job(self) -> None:
        """A job that is started again must find nothing left to do."""
        self._queue.finish()
        self.session.ranks.stop_if_signalled()
        saver = saver_for_resuming(self.trainer)
        if saver and self._is_restart:
            saver.mark_job_done(self.trainer)
        self.resume.logs.finish()

    def _configure_callbacks(self) -> None:
        trainer = self.trainer
        if extra := read_callbacks(self.session.hooks.configure_callbacks(), "What `configure_callbacks` returns"):
            replaced = {kind for new in extra for kind in type(new).__mro__} - {Callback}
            kept = [old for old in trainer.callbacks if type(old) not in replaced and old not in extra]
            if ProgressBar in replaced:  # Two would draw over each other.
                kept = [old for old in kept if not isinstance(old, ProgressBar)]
            trainer.callbacks = self._across_calls.savers.arrange([*kept, *extra])
            self.session.attach()

    def _prepare_data(self) -> None:
        trainer = self.trainer
        for owner in self.session.hooks.record("prepare_data").owners:
            for host, call in self.session.hooks.calls_on("prepare_data", owner):
                if not (trainer.local_rank if host.prepare_data_per_node else trainer.global_rank):
                    call()
        if trainer.world_size > 1:
            trainer.strategy.barrier("`prepare_data`")

    def _prepare(self, ckpt_path: CheckpointPath, weights_only: bool | None, *, is_job: bool) -> None:
        trainer, s = self.trainer, self.session
        hooks, fitting = s.hooks, s.fn is TrainerFn.FITTING
        strategy = trainer.strategy
        strategy.setup_environment()
        announce_device(s.module, strategy.root_device)
        self._queue.begin()
        open_loggers(s)
        hooks.setup(s.fn)
        with strategy.model_sharded_context():
            hooks.configure_sharded_model()
        with ExitStack() as contexts:
            if hooks.is_overridden("configure_model"):
                contexts.enter_context(strategy.tensor_init_context())
                contexts.enter_context(strategy.model_sharded_context())
                contexts.enter_context(strategy.precision_plugin.module_init_context())
            hooks.configure_model()
        if self._compiler is not None:
            self._compile(self._compiler)
        s.module.trainer = trainer  # Those hooks may have added submodules or callbacks, or assigned other hooks.
        if hooks.is_stale():
            s.attach()

        choice, savers = self._across_calls.checkpoint, trainer.checkpoint_callbacks
        job = Job.of(s, is_restartable=choice.means_last(ckpt_path, savers, fitting=fitting))
        path = choice.choose(ckpt_path, savers, s, job, dry_run=trainer.fast_dev_run, requeued=self._queue.take_up(job))
        weights_only = self._queue.weights_only(weights_only)
        if strategy.restore_checkpoint_after_setup:
            _set_up_strategy(trainer)
        if path is not None:
            checkpoint, name = hooks.strategy_load_checkpoint(path, weights_only), name_of(path)
            if fitting:
                checkpoints.require_training_state(s, checkpoint, name)
            checkpoints.restore_user_state(s, checkpoint, name)
        if not strategy.restore_checkpoint_after_setup:
            _set_up_strategy(trainer)
        if fitting:
            trainer.strategy.setup_optimizers(trainer)
            self.resume.added_parameters.note_configured()
            job.note_optimizers(s)
            if job.is_restartable and path is not None:
                difference = job.difference_from(Job.in_checkpoint(checkpoint, s))
                refuse_other_experiment(name, s.ranks.from_first("comparing two jobs", difference))
        self._across_calls.setup_draws.make_up(s.device)
        if is_job:
            hooks.on_fit_start()
            self._begin_job(job)
        if fitting or not (trainer.inference_mode or self._is_lent):
            self._clear_gradients()
        if trainer.loggers and trainer.enable_autolog_hparams:
            describe_run(s)
        if path is not None:
            checkpoints.restore_precision(s, checkpoint)
            if fitting:
                checkpoints.restore_training_state(s, self.resume, checkpoint, name)

    def _begin_job(self, job: Job) -> None:
        """Tell the parts whether this is a job that is started with its latest checkpoint, however often."""
        trainer = self.trainer
        saver = saver_for_resuming(trainer)
        is_from_last = saver is not None and trainer.ckpt_path == saver.last_model_path
        keeps_last = job.is_restartable or (is_from_last and not job.is_requeued)
        self._is_restart = keeps_last or job.is_requeued
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint):
                callback.expect_restarts(self._is_restart, keeps_last=keeps_last and callback is saver)
        folders = [str(getattr(callback, "dirpath", "")) for callback in trainer.checkpoint_callbacks]
        self.resume.logs.identify(job.name(folders), is_restart=self._is_restart)
        self.resume.begin(job)

    def _clear_gradients(self) -> None:
        """Drop what a dry run or an earlier call has left, which a step that updates by hand would apply."""
        self.session.module.zero_grad()
        if self.session.fn is TrainerFn.FITTING:
            for optimizer in self.trainer.optimizers:  # It may have parameters from outside the module.
                for group in optimizer.param_groups:
                    for parameter in group["params"]:
                        parameter.grad = None

    def _compile(self, compiler: Callable[..., Any]) -> None:
        """For this call, run `forward` and the steps as `torch.compile` would, and trace none of the trainer."""
        hooks, module = self.session.hooks, self.session.module
        patches.unpatch(vars(module), "compile")
        steps = [hook.name for hook in hooks.registry.hooks if hook.is_step and hooks.is_overridden(hook.key)]
        for name in ("forward", *steps):
            patches.patch(module, "compile", name, compiler(getattr(module, name)))
        for name in _CALLS_OF_THE_TRAINER:
            patches.patch(module, "compile", name, torch.compiler.disable(getattr(module, name)))

    def _recover(self, error: BaseException) -> list[Exception]:
        """Tell every owner, and leave the module fit for another run. Returns what failed on the way."""
        s = self.session
        s.eval_modes.restore()
        s.eval_modes.forget()
        for optimizer in self.trainer.optimizers[:1]:
            Module.untoggle_optimizer(s.module, optimizer)
        failures = s.hooks.call_all("on_exception", error)
        try:
            s.training_log.reset()
            self.trainer.strategy.teardown()
        except Exception as failure:  # A device that has failed may not give the weights back.
            failures.append(failure)
        return failures + self._teardown()

    def _teardown(self) -> list[Exception]:
        is_needed, self._needs_teardown = self._needs_teardown, False
        return self.session.hooks.call_all("teardown", self.session.fn) if is_needed else []

    def _finish(self, state: TrainerState) -> None:
        s = self.session
        if state.status is TrainerStatus.RUNNING:
            state.status = TrainerStatus.FINISHED
        state.stage = None
        s.hooks.release()
        for nested in lightning_modules_in(s.module):
            patches.unpatch(vars(nested), "dispatch")
        if self._compiler is not None:
            patches.unpatch(vars(s.module), "compile")
        s.loaders.close()
        if s.fn is not TrainerFn.FITTING:
            make_updatable(s.module)

    def _finalize_loggers(self, state: TrainerState) -> None:
        with ExitStack() as each:
            for logger in reversed(self.trainer.loggers):
                on_leaving(
                    each, self.session.loggers.call, logger, "finalize", "success" if state.finished else "failed"
                )


def _give_module_back(lender: Trainer) -> None:
    """One of that trainer's hooks has lent the module to this call."""
    session_of(lender).attach()
    lender.strategy.setup_environment()
    _set_up_strategy(lender)


def _set_up_strategy(trainer: Trainer) -> None:
    setup = trainer.strategy.setup
    setup(*[trainer] if takes_arguments(setup) else [])
