"""Runs a job under a process that kills all of the job's, as soon as the command lets go of it or dies."""

import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import psutil

from conformance.rehearsing.isolation import linux

_POLL_SECONDS = 0.02


class CannotStart(Exception):
    """The job was not started. The message says why."""


class Keeper:
    """Runs the job in a process of its own, which ends all that the job leaves behind.

    `isolate` is called in the keeper's process, before the job starts there.
    """

    def __init__(
        self, command: list[str], environment: Mapping[str, str], log: Path, isolate: Callable[[], None]
    ) -> None:
        self._command = command
        self._environment = environment
        self._log = log
        self._isolate = isolate

    def __enter__(self) -> Self:
        self.connection, theirs = multiprocessing.Pipe()
        """It can be read once the job's first process has ended."""
        self._process = multiprocessing.get_context("fork").Process(target=self._keep, args=(theirs,))
        self._process.start()
        theirs.close()
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.close()
        self._process.join()

    def status(self) -> int:
        """Wait for the job's first process, and return its exit status, which is negative for a signal."""
        try:
            answer = self.connection.recv()
        except EOFError:
            answer = "the process that keeps it has died"
        if isinstance(answer, str):
            raise CannotStart(answer)
        return int(answer)

    def _keep(self, command: "Connection[Any, Any]") -> None:
        """Be the keeper's process: run the job, and then kill all that is left of it."""
        self.connection.close()
        os.setsid()  # Ctrl-C is for the command, which then lets go.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        try:
            with suppress(ConnectionError):
                self._run(command)
        finally:
            _kill_descendants()
            os._exit(0)

    def _run(self, command: "Connection[Any, Any]") -> None:
        """Start the job, send its status or why it did not start, and return when the command lets go."""
        try:
            log = self._log.open("wb")
            if sys.platform == "linux":
                linux.call("prctl", linux.SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans become this process's children.
            self._isolate()
            job = subprocess.Popen(
                self._command, env=self._environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
            )
        except OSError as error:
            command.send(str(error))
            return
        try:
            while job.poll() is None:
                if command.poll(_POLL_SECONDS):
                    return
            command.send(job.returncode)
            command.poll(None)
        finally:
            with suppress(OSError):
                os.killpg(job.pid, signal.SIGKILL)


def _kill_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        with suppress(ChildProcessError):
            os.wait()
