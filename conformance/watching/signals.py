"""Passes signals on from the command to the program, so that each reaches the program once."""

import ctypes
import os
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

_NAMES = "INT TERM HUP QUIT USR1 USR2 ALRM VTALRM PROF XCPU XFSZ ABRT IO PWR URG WINCH TSTP CONT"
_PR_SET_PDEATHSIG = 1
# It blocks all signals. Asked for one, it says whether that has come, or comes within a moment.
_WITNESS = """
import os, signal, time
while question := os.read(0, 1):
    deadline = time.monotonic() + 0.25
    while question[0] not in signal.sigpending() and time.monotonic() < deadline:
        time.sleep(0.005)
    has_come = question[0] in signal.sigpending()
    if has_come:
        signal.sigwait([question[0]])
    os.write(1, bytes([has_come]))
"""


def _passed_on() -> list[int]:
    numbers = [int(getattr(signal, f"SIG{name}")) for name in _NAMES.split() if hasattr(signal, f"SIG{name}")]
    if hasattr(signal, "SIGRTMIN"):
        numbers += range(signal.SIGRTMIN, signal.SIGRTMAX + 1)
    return numbers


class SignalRelay:
    """Runs the program, and stands in for it towards whoever signals this process.

    Ctrl-C and most schedulers signal a whole group, which has the program in it already. An idle process in the same
    group tells the two cases apart: it gets only a signal that was not for this process alone.
    """

    def __init__(self) -> None:
        self._program: subprocess.Popen[bytes] | None = None
        self._witness: subprocess.Popen[bytes] | None = None
        self._handlers: dict[int, Any] = {}
        self._received: deque[int] = deque()
        self._is_relaying = False

    def __enter__(self) -> Self:
        if os.name == "posix":
            self._witness = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _WITNESS],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()),
            )
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self._witness is not None:
            self._witness.communicate()

    def run(self, command: list[str], environment: dict[str, str]) -> int:
        """Run the program, and return its status, which is negative for a signal."""
        self._is_relaying = True  # Signals wait until there is a program to get them.
        ignored = {number for number in _passed_on() if signal.getsignal(number) is signal.SIG_IGN}
        for number in set(_passed_on()) - ignored:  # The program inherits that a signal is ignored, as under `nohup`.
            with suppress(ValueError):  # Only the main thread may set a handler.
                self._handlers[number] = signal.signal(number, self._receive) or signal.SIG_DFL
        self._program = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=_dying_with_parent())
        for number in set(self._received):
            self._program.send_signal(number)
        self._received.clear()
        self._is_relaying = False
        return self._program.wait()

    def _receive(self, number: int, _: object) -> None:
        self._received.append(number)
        if self._is_relaying:  # This handler has interrupted itself.
            return
        self._is_relaying = True
        try:
            while self._received:
                self._relay(self._received.popleft())
        finally:
            self._is_relaying = False

    def _relay(self, number: int) -> None:
        program = self._program
        if program is None or program.returncode is not None:
            return
        with suppress(ProcessLookupError, PermissionError):
            if not self._was_for_the_group(number):
                os.kill(program.pid, number)
            elif os.name == "posix" and (group := os.getpgid(program.pid)) != os.getpgrp():
                os.killpg(group, number)  # Alone, it would have led this group, and `setpgrp` would have done nothing.
        if number == getattr(signal, "SIGTSTP", None):
            os.kill(os.getpid(), signal.SIGSTOP)  # The shell waits for this process to stop.

    def _was_for_the_group(self, number: int) -> bool:
        if self._witness is None:
            return number == signal.SIGINT  # A console sends Ctrl-C to all of its processes.
        assert self._witness.stdin is not None
        assert self._witness.stdout is not None
        try:
            self._witness.stdin.write(bytes([number]))
            return self._witness.stdout.read(1) == b"\1"
        except OSError:
            return False


def _dying_with_parent() -> Callable[[], object] | None:
    """Return what a new process runs so that it is killed with this one. SIGKILL cannot be passed on."""
    if sys.platform != "linux":
        return None
    set_option = ctypes.CDLL(None).prctl
    return lambda: set_option(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
