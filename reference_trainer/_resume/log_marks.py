"""Keeps the logs in step with the checkpoints."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypedDict

from reference_trainer._base.rewinding import Mark, Rewindable
from reference_trainer._resume.job import is_over
from reference_trainer._session import Session
from spec import Work


class _Stretch(TypedDict):
    """Where an unfinished job's rows are in a log."""

    batches: int
    """How many it had trained on at `start`."""
    start: Mark | None
    end: Mark | None
    """Set once another job has begun to add to the log."""


class LogMarks:
    """Notes in a checkpoint how far each log had come, and takes the logs back there when training goes on from it."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._job = ""
        self._is_restart = False
        self._loaded: dict[str, Mark] | None = None
        """A checkpoint's marks, until the logs are back at them."""
        self._before_validation: dict[str, Mark] | None = None

    def identify(self, job: str, *, is_restart: bool) -> None:
        """Name the job. `job` tells this `fit` from others that share its logs."""
        self._job = job
        self._is_restart = is_restart

    def send_due_row(self) -> None:
        """Send the row of the batch or epoch that is closing, ahead of a save.

        That row follows the closing hook, in which the save is, so the checkpoint's marks would leave it out.
        """
        session = self._session
        hook = session.closing.open
        if hook is None or not session.settings.loggers:
            return
        with suppress(OSError):  # A log on a full disk is no reason to go without the checkpoint.
            if hook.closes is Work.BATCH and session.position.closes_window and session.loggers.step_row_due():
                session.loggers.send_step_row(session.training_log)
            elif hook.closes is Work.EPOCH:
                session.loggers.send_epoch_row(session.training_log)

    @contextmanager
    def validating(self) -> Iterator[None]:
        self._before_validation = self._marks(durable=False)
        yield
        self._before_validation = None

    def state_dict(self) -> dict[str, Any]:
        if self._loaded is not None:
            return {"log_marks": self._loaded}
        marks = self._marks(durable=True)
        if is_over(self._session) and not self._session.position.resume_point().is_inside_epoch:
            marks = {}  # Nothing is logged again, and what follows, such as a test's rows, stays if training goes on.
        if self._before_validation is not None and self._session.position.validation_pending:
            marks = self._before_validation  # It is run again, and sends its rows again.
        return {"log_marks": marks}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._loaded = saved.get("log_marks", {})

    def start_afresh(self) -> None:
        """Take up the logs of a run without a checkpoint. Call this before `on_train_start`, whose rows are new."""
        if self._loaded is None:
            self._take_up_logs({})

    def rewind(self) -> None:
        """Take the logs back to the checkpoint. Call this after `on_train_start`, whose rows they have had."""
        if self._loaded is not None:
            self._take_up_logs(self._loaded)
        self._loaded = None

    def finish(self) -> None:
        """Strike this job from the logs' unfinished ones, so that a later `fit` from the beginning is another run."""
        for logger in self._loggers().values():
            jobs = logger.read_jobs() or {}
            if jobs.pop(self._job, None) is not None:
                logger.write_jobs(jobs)

    def _take_up_logs(self, marks: dict[str, Mark]) -> None:
        """Take back this job's rows since its mark or, without one, since an attempt that began at the same batch."""
        batches = self._session.position.total_batches
        for name, logger in self._loggers().items():
            jobs: dict[str, _Stretch] | None = logger.read_jobs()
            own = (jobs or {}).get(self._job) or _Stretch(batches=batches, start=None, end=None)
            start = own["start"] if own["batches"] == batches else None
            if mark := marks.get(name, start):
                self._session.loggers.call(logger, "rewind_to", mark, own["end"], is_restart=self._is_restart)
            if jobs is None:
                continue
            now = logger.mark_position(durable=True)
            for stretch in jobs.values():
                stretch["end"] = stretch["end"] or now
            logger.write_jobs(jobs | {self._job: _Stretch(batches=batches, start=now, end=None)})

    def _marks(self, *, durable: bool) -> dict[str, Mark]:
        marks = {}
        for name, logger in self._loggers().items():
            try:
                mark = self._session.loggers.call(logger, "mark_position", durable=durable)
            except OSError as error:
                warnings.warn(f"{name} cannot be written, so a resumed run may repeat its rows: {error}", stacklevel=1)
                continue
            if mark is not None:
                marks[name] = mark
        return marks

    def _loggers(self) -> dict[str, Rewindable]:
        """Return the loggers that this rank writes to, each named by its class and its number within that class."""
        if self._session.ranks.rank:
            return {}
        named = {}
        seen: Counter[str] = Counter()
        for logger in self._session.settings.loggers:
            if isinstance(logger, Rewindable):
                kind = type(logger).__name__
                seen[kind] += 1
                named[f"{kind}#{seen[kind]}"] = logger
        return named
