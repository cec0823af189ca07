"""What outlasts a call in a process of a SLURM job: the requeue itself, and the files to remove in the end."""

from __future__ import annotations

import atexit
import os
import re
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

from reference_trainer._base import slurm
from reference_trainer._base.rank_zero import rank_zero_only
from reference_trainer._base.signals import Standby
from reference_trainer._checkpoint_io.background import AsyncCheckpointIO
from reference_trainer._checkpoint_io.plugins import CheckpointIO
from reference_trainer.trainer.requeueing.journal import Entry, Journal

_MOST_IDLE_ATTEMPTS = 3
_SCONTROL_SECONDS = 60
_SQUEUE_SECONDS = 10


class _Kept(NamedTuple):
    journal: Journal
    entry: Entry
    storage: CheckpointIO


class Program:
    def __init__(self, job: str) -> None:
        self.job = job
        """What `scontrol` calls it."""
        self.journal: Journal | None = None
        self.modules: weakref.WeakSet[object] = weakref.WeakSet()
        """Those that have been in a call."""
        self.is_stopped = False
        """Whether a signal has ended a call, so that the job may be started again."""
        self.has_warned_of_lost_work = False
        self.has_taken_back_rows = False
        """Whether a `fit` that had finished is trained again, and so has removed later calls' rows from its logs."""
        self._is_requeued = False
        self._is_over = False
        self._kept: list[_Kept] = []
        self._pid = os.getpid()
        atexit.register(self._remove_files)

    def stand_by(self, number: int) -> None:
        """Handle that signal from now on, unless the program does. Between two calls, it would end the job."""
        if _is_main_thread() and signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, Standby(partial(self._between_calls, number)))

    def _between_calls(self, number: int) -> None:
        """Every finished `fit` has its file, so there is nothing to save. The other ranks wait to be ended."""
        if self._is_over:
            return
        self.is_stopped = True
        if not (rank_zero_only.rank or self._is_requeued) and self.requeue():
            outlast_sigterm()
            raise SystemExit(128 + number)

    def requeue(self) -> bool:
        """Put the job back into the queue, or say why not. Returns whether it is there."""
        if self._is_requeued:
            return True
        problem = self._lack_of_progress() or _ask_scontrol(self.job)
        self._is_requeued = problem is None
        if problem is None:
            say(f"SLURM job {self.job} is requeued.")
        else:
            say(
                f"SLURM job {self.job} could not be requeued: {problem}\nWhat it has saved is kept. To go on, run "
                f"`scontrol requeue {self.job}`, or pass its checkpoint as `ckpt_path` in a new job."
            )
        return self._is_requeued

    def is_in_grace_time(self) -> bool:
        """Whether SLURM has chosen the job for pre-emption, and lets it run on. An exit then counts as a failure."""
        command = ["squeue", "--noheader", f"--jobs={self.job}", "--Format=State,PreemptTime"]
        try:
            answer = subprocess.run(command, capture_output=True, timeout=_SQUEUE_SECONDS).stdout
        except (OSError, subprocess.TimeoutExpired):
            return False
        return re.match(rb"\s*RUNNING\s.*\d", answer) is not None

    def _lack_of_progress(self) -> str | None:
        """A job whose test, say, takes longer than its time limit would otherwise be requeued for ever."""
        try:
            entries = [] if self.journal is None else self.journal.entries()
        except OSError as error:
            return f"it would start from the beginning, since its notes cannot be kept. {error}"
        if entries and slurm.restarts() - max(entry.gained_in for entry in entries) >= _MOST_IDLE_ATTEMPTS:
            return f"it has got no further in {_MOST_IDLE_ATTEMPTS} starts, and may need a longer time limit."
        return None

    def keep_until_exit(self, journal: Journal, entry: Entry, storage: CheckpointIO) -> None:
        """Remove the checkpoint of that finished call once the whole program has come to its end."""
        while isinstance(storage, AsyncCheckpointIO):  # No thread can be started at exit.
            storage = storage.checkpoint_io
        self._kept.append(_Kept(journal, entry, storage))

    def _remove_files(self) -> None:
        if os.getpid() != self._pid or self.is_stopped or hasattr(sys, "last_value"):
            return
        self._is_over = True
        for journal, entry, storage in self._kept:
            with suppress(OSError):
                if entry.checkpoint is not None:
                    storage.remove_checkpoint(entry.checkpoint)
                entry.checkpoint = None
                entry.has_exited = True
                if os.path.exists(journal.path):  # Its folder may have been a temporary one.
                    journal.note(entry)


@cache
def program_of(job: str, attempt: int, pid: int) -> Program:
    """Return the one for this process. A fork has its own."""
    return Program(job)


def outlast_sigterm() -> None:
    """A requeue has SLURM send SIGTERM at once, which would cut short the program's own cleaning up."""

    def once(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)

    if _is_main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, once)


def say(message: str) -> None:
    with suppress(OSError):
        os.write(2, f"{message}\n".encode(errors="replace"))  # `print` fails if it is what a signal interrupted.


def _ask_scontrol(job: str) -> str | None:
    """Return what went wrong, if anything."""
    try:
        done = subprocess.run(
            ["scontrol", "requeue", job], capture_output=True, text=True, errors="replace", timeout=_SCONTROL_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"{error}."
    if done.returncode in (0, -signal.SIGTERM):  # The requeue ends every process of the job, `scontrol` too.
        return None
    return f"`scontrol` exited with status {done.returncode}. {done.stderr.strip() or done.stdout.strip()}"


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
