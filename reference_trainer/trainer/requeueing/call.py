"""What an entry point does for the sake of a SLURM job: nothing, or requeueing it after the warning signal."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from reference_trainer._base.paths import Location
from reference_trainer._base.rank_zero import rank_zero_only
from reference_trainer._resume.job import Job
from reference_trainer._session import Session
from reference_trainer.trainer.requeueing.program import Program, outlast_sigterm

if TYPE_CHECKING:
    pass

IS_IN_CALL = ContextVar("is_in_call", default=False)


class Unqueued:
    """A call that no requeue will interrupt. The methods are in the order that they are called."""

    @contextmanager
    def attended(self) -> Iterator[None]:
        """Surrounds the call and its cleaning up, while the ranks are together."""
        yield

    def begin(self) -> None:
        """The loggers are about to be opened."""

    def take_up(self, job: Job) -> Location | None:
        """Return the checkpoint at which an earlier start of the SLURM job has left this call. `setup` has run."""
        return None

    def weights_only(self, given: bool | None) -> bool | None:
        """Return how to load the call's checkpoint."""
        return given

    def finish(self) -> None:
        """The loop of a `fit` is over."""


class QueuedCall(Unqueued):
    """Requeues the job once the warning signal has ended the call."""

    def __init__(self, program: Program, warning: int, session: Session) -> None:
        self._program = program
        self._warning = warning
        self._session = session
        self._is_saving = False

    @contextmanager
    def attended(self) -> Iterator[None]:
        token = IS_IN_CALL.set(True)
        try:
            yield
        except BaseException as error:
            self._program.is_stopped |= bool(self._signal())
            is_by_slurm = self._signal() in (self._warning, signal.SIGTERM)
            if is_by_slurm and not self._is_saving:  # After a failed save, the job needs someone's help.
                self._requeue(is_orderly=error is self._session.signals.orderly_exit)
            raise
        finally:
            IS_IN_CALL.reset(token)

    def _signal(self) -> int:
        signals = self._session.signals
        return signals.received or signals.caught_here

    def _is_warned(self) -> bool:
        return self._signal() == self._warning

    def _requeue(self, *, is_orderly: bool) -> None:
        """SIGTERM may also be from `scancel`, or from a requeue that is under way."""
        ranks, program = self._session.ranks, self._program
        is_first = not (ranks.rank or rank_zero_only.rank)
        is_due = self._is_warned() or (is_first and program.is_in_grace_time())
        if is_orderly:
            is_due = ranks.on_any("a look at the queue", is_due)
        if is_due:
            outlast_sigterm()
        if is_due and is_orderly:
            ranks.on_any("the requeue", True)  # No rank is still cleaning up when SLURM ends the job.
        if is_due and is_first:
            program.requeue()
