"""Runs each part in a process group of its own, so that a crash, a hang or a CUDA error costs only that part."""

import os
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import ParseError

from tests.on_gpu.machine import ROOT, environment
from tests.on_gpu.parts import NO_CARD
from tests.on_gpu.results import Outcome, Result

GRACE = 5
"""Seconds that an interrupted part gets to report what it has finished."""


@dataclass
class Run:
    device: str
    checks: str
    """The suite's `-k`."""
    scratch: Path
    log: Path
    deadline: float

    def part(self, part):
        if part.needs_card and self.device == "cpu":
            return Result(skips=Counter([NO_CARD]))
        started, report = time.monotonic(), self.scratch / part.name
        if (limit := min(part.seconds, self.deadline - started)) <= 0:
            return Result(unfinished=Outcome.NOT_RUN, notes=["No time was left."])
        status, output = self._execute(part.name, part.arguments(self, report), limit)
        try:
            result = part.read(report, output, status)
        except (OSError, ParseError, ValueError):
            result = Result(failures=[f"It wrote no report. Its output ends: {output[-200:]}"])
        if status is None:
            result.unfinished = Outcome.TIMED_OUT
            result.notes.append(f"It was stopped after {limit:.0f} s.")
        elif status and not result.failures:
            result.failures.append(f"It ended with status {status}.")
        result.seconds = time.monotonic() - started
        return result

    def _execute(self, name, arguments, limit):
        """The exit status, or `None` past the limit, and the output."""
        with self.log.open("a+b", buffering=0) as log:  # Not a pipe, which a stray child could hold open.
            log.write(f"\n######## {name}\n".encode())
            start, status = log.tell(), None
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=environment(self.device),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                status = _wait(process, limit)
                if status is None:
                    process.send_signal(signal.SIGINT)
                    _wait(process, GRACE)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                _wait(process, GRACE)  # One that is stuck in the driver cannot be killed.
            log.seek(start)
            return status, log.read().decode(errors="replace").strip()


def _wait(process, seconds):
    with suppress(subprocess.TimeoutExpired):
        return process.wait(seconds)
    return None
