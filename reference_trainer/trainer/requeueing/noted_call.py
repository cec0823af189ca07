"""One call of an entry point in a SLURM job: what it saves for a requeue, and what it takes up after one."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from reference_trainer._base import paths, slurm
from reference_trainer._base.paths import Location
from reference_trainer._base.states import TrainerFn
from reference_trainer._base.urls import is_url
from reference_trainer._checkpoint_io.background import finish_writes
from reference_trainer._resume.job import Job
from reference_trainer._resume.resume import Resume
from reference_trainer._session import Session
from reference_trainer.callbacks import ModelCheckpoint
from reference_trainer.callbacks.monitoring import is_real_fit
from reference_trainer.module import session_of
from reference_trainer.trainer.last_checkpoint import furthest_of_call
from reference_trainer.trainer.requeueing import logs
from reference_trainer.trainer.requeueing.call import QueuedCall
from reference_trainer.trainer.requeueing.identity import identify
from reference_trainer.trainer.requeueing.journal import Entry, Journal, absolute, job_label
from reference_trainer.trainer.requeueing.program import Program, say
from reference_trainer.trainer.sessions import saver_for_resuming

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer

_TURN_OFF = "To do without requeueing, pass `plugins=SLURMEnvironment(auto_requeue=False)`."


class _Plan(NamedTuple):
    """What rank 0, which keeps the journal, tells the others about a `fit`."""

    name: str = ""
    """The call's, which no other job's has. Empty if nothing can be saved for it."""
    checkpoint: Location | None = None
    is_own_file: bool = False
    """Whether the checkpoint belongs to the user that the job runs as."""
    final_epoch: int | None = None
    """The trainer's `current_epoch` after the call, if the checkpoint is from its end."""


class NotedCall(QueuedCall):
    """Also keeps the call's entry in the journal and, for a `fit`, its checkpoint."""

    def __init__(self, program: Program, warning: int, trainer: Trainer, session: Session, resume: Resume) -> None:
        super().__init__(program, warning, session)
        self._trainer = trainer
        self._resume = resume
        self._is_fit = session.fn is TrainerFn.FITTING
        self._journal = Journal(trainer.default_root_dir)
        self._entry: Entry | None = None
        """Only rank 0 has it."""
        self._plan = _Plan()
        self._replaces_lost_work = False
        self._has_finished = False
        session.signals.before_exit = partial(self._save_on_signal, session.signals.before_exit)

    @contextmanager
    def attended(self) -> Iterator[None]:
        with super().attended():
            yield
        if self._entry is not None and not (self._is_fit or self._entry.is_finished):
            self._entry.is_finished = True
            self._entry.gained_in = self._entry.attempt
            self._note(self._entry)

    def begin(self) -> None:
        session, program = self._session, self._program
        if session.ranks.rank:
            return
        identity = identify(self._trainer, session, is_new_module=session.module not in program.modules)
        program.modules.add(session.module)
        program.journal = self._journal
        with self._noting():
            self._entry = self._journal.claim(identity, is_fit=self._is_fit)
        if self._entry is not None:
            self._return_to_folders(self._entry)
        for logger in session.settings.loggers:
            logs.reserve_version(logger)

    def _return_to_folders(self, entry: Entry) -> None:
        """The program may have named them after the time, or after a logger's next version."""
        for logger, run in zip(self._session.settings.loggers, entry.runs, strict=False):
            if run is not None:
                logs.go_on_in(logger, run)
        for saver, folder in zip(self._savers(), entry.folders, strict=False):
            if saver.dirpath and absolute(saver.dirpath) != folder and paths.exists(folder):
                saver.dirpath = folder
        if entry.runs:
            _let_configuration_be_saved_again(self._trainer)

    def _savers(self) -> list[ModelCheckpoint]:
        return [saver for saver in self._trainer.checkpoint_callbacks if isinstance(saver, ModelCheckpoint)]

    def take_up(self, job: Job) -> Location | None:
        session = self._session
        if (entry := self._entry) is not None:
            if self._is_fit:
                self._plan = self._plan_for(entry)
            self._take_up_logs(entry, job)
            entry.runs = [logs.run_of(logger) for logger in session.settings.loggers]
            self._note(entry)
        if not self._is_fit:
            return None
        plan = self._plan = session.ranks.from_first("looking for a requeued job's checkpoint", self._plan)
        job.slurm_call = plan.name
        job.is_requeued = plan.checkpoint is not None
        session.stopping.is_finished = plan.final_epoch is not None
        if plan.checkpoint is not None and not session.ranks.rank:
            say(f"SLURM job {self._program.job} goes on from {plan.checkpoint}.")
        return plan.checkpoint

    def _plan_for(self, entry: Entry) -> _Plan:
        name = f"{job_label()}-{entry.name}"
        savers = self._savers()
        found: Location | None = None
        if entry.checkpoint is not None and paths.exists(entry.checkpoint):
            found = paths.location(entry.checkpoint, "default_root_dir")
        elif entry.checkpoint is not None:
            warnings.warn(f"{entry.checkpoint}, which this job saved before its requeue, is gone.", stacklevel=1)
        final_epoch = entry.epoch if found is not None and entry.is_finished else None
        if final_epoch is None:  # A job that is killed without a warning has only what its callbacks have saved.
            found = furthest_of_call(savers, entry.folders, name, after=entry.batches if found else -1) or found
        if found is None and not entry.is_finished:
            self._warn_of_lost_work()
        entry.folders = [absolute(saver.dirpath or "") for saver in savers]
        is_own_file = found is not None and not is_url(found) and os.stat(found).st_uid == os.geteuid()
        return _Plan(name, found, is_own_file, final_epoch)

    def _warn_of_lost_work(self) -> None:
        with self._noting():
            earlier = [entry for entry in self._journal.entries() if entry.attempt < slurm.restarts()]
            files = [entry.checkpoint for entry in earlier if entry.checkpoint and not entry.is_finished]
            if files and not self._program.has_warned_of_lost_work:
                self._program.has_warned_of_lost_work = self._replaces_lost_work = True
                warnings.warn(
                    f"This `fit` starts afresh. Before its requeue, the job saved {files[-1]}, but for another command "
                    "line, module, hyperparameter, seed or folder. Keep those the same at each start of the job.",
                    stacklevel=1,
                )

    def _take_up_logs(self, entry: Entry, job: Job) -> None:
        """Have each row of this call in the logs once. With a checkpoint, resuming sees to that."""
        session, program, plan = self._session, self._program, self._plan
        if plan.checkpoint is not None and plan.final_epoch is None:
            earlier = Job.in_file(plan.checkpoint, session)
            program.has_taken_back_rows |= entry.is_finished and not earlier.is_over
        elif entry.is_finished:
            session.loggers.is_muted = not program.has_taken_back_rows
        elif not job.is_restartable:
            logs.take_back(session, entry)
            entry.log_starts = logs.marks(session)
            entry.log_ends = []

    def weights_only(self, given: bool | None) -> bool | None:
        """The job's own file may hold any object that the program has put there, and nobody is there to allow it."""
        return False if given is None and self._plan.is_own_file else given

    def finish(self) -> None:
        """Save the result, since a requeue during a later call starts the program from the top."""
        session, entry = self._session, self._entry
        if self._plan.final_epoch is not None:
            if session.position.epoch < self._plan.final_epoch:  # A checkpoint takes up an epoch that was cut short.
                session.position.count_epoch()
        elif self._plan.name:
            self._save_result()
        self._has_finished = True
        if entry is not None:
            self._program.keep_until_exit(self._journal, entry, self._trainer.strategy.checkpoint_io)

    def _save_result(self) -> None:
        try:
            with self._resume.as_it_is_now():
                self._save(f".{self._plan.name}.finished", is_final=True)
        except Exception as error:
            if self._session.ranks.size > 1:  # The others have been told of a failure.
                error.add_note(f"This checkpoint was for a requeue of the SLURM job. {_TURN_OFF}")
                raise
            warnings.warn(f"A requeued job would repeat this `fit`: {error!r}. {_TURN_OFF}", stacklevel=1)

    def _save_on_signal(self, save_last: Callable[[], None]) -> None:
        trainer = self._trainer
        if self._has_finished or session_of(trainer) is not self._session:  # A trial stops the outer call next.
            return
        if not (self._plan.name and is_real_fit(trainer)):
            save_last()
            if self._entry is not None and not self._is_fit:
                self._entry.log_ends = logs.marks(self._session)
                self._note(self._entry)
            return
        self._is_saving = True
        # Jobs that share a folder are warned at the same moment, so `last.ckpt` alone could be another job's.
        saver = saver_for_resuming(trainer)
        if saver is not None and (saver.save_last or saver.last_model_path or not self._is_warned()):
            save_last()
        path = self._save(f"{self._plan.name}.ckpt", is_final=False)
        self._is_saving = False
        if self._entry is not None:
            say(f"Saved {path}. SLURM job {self._program.job} goes on from it once it is requeued.")

    def _save(self, file_name: str, *, is_final: bool) -> str:
        trainer, entry, position = self._trainer, self._entry, self._session.position
        path = absolute(os.path.join(trainer.default_root_dir, file_name))
        path = self._session.ranks.from_first("naming a checkpoint", path)
        trainer.save_checkpoint(path)
        finish_writes(trainer.strategy.checkpoint_io)
        if entry is None:
            return path
        displaced = entry.checkpoint
        has_trained = position.total_batches > entry.batches and not self._replaces_lost_work
        if has_trained or (is_final and not entry.is_finished):
            entry.gained_in = entry.attempt
        entry.checkpoint = path
        entry.batches = position.total_batches
        entry.epoch = position.epoch
        entry.is_finished = is_final
        entry.has_exited = False
        self._journal.note(entry)
        if displaced not in (None, path):
            trainer.strategy.remove_checkpoint(displaced)
        return path

    def _note(self, entry: Entry) -> None:
        with self._noting():
            self._journal.note(entry)

    @contextmanager
    def _noting(self) -> Iterator[None]:
        """A job that may never be requeued must not fail for the journal's sake."""
        try:
            yield
        except OSError as error:
            warnings.warn(f"A requeued job may not find its checkpoint: {error}. {_TURN_OFF}", stacklevel=1)


def _let_configuration_be_saved_again(trainer: Trainer) -> None:
    """`LightningCLI` refuses a log folder that has its configuration already."""
    for callback in trainer.callbacks:
        if any(kind.__name__ == "SaveConfigCallback" for kind in type(callback).__mro__):
            vars(callback)["overwrite"] = True
