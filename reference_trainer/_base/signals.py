"""Turns SIGTERM, SIGINT and the warnings of job schedulers into a request to stop at the next batch boundary."""

from __future__ import annotations

import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, ClassVar, NoReturn

from torch.utils.data import get_worker_info

from reference_trainer._base.output import GuardedOutput

# Schedulers and closing terminals send these. A program that handles one itself has another use for it.
_IF_UNHANDLED = [getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2", "SIGHUP", "SIGXCPU") if hasattr(signal, name)]
_INSISTENT = (signal.SIGTERM, signal.SIGINT)
"""Sent again, these stop a run at once."""
_ALL_SIGNALS = tuple(signal.Signals)
STOP_STATUSES = {128 + number for number in (*_INSISTENT, *_IF_UNHANDLED)}
"""What a process exits with after a signal has stopped its run."""
_ECHO_SECONDS = 1.0
"""`timeout`, launchers and schedulers signal both a process and its group, so one request can arrive twice."""


class Standby:
    """A handler for the time between runs. A run takes its signal over, and stops for one that has come meanwhile."""

    def __init__(self, act: Callable[[], None]) -> None:
        self.has_come = False
        self._act = act
        self._process = os.getpid()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._process and not self.has_come:
            self.has_come = True
            self._act()
        elif os.getpid() != self._process and number in _INSISTENT:  # A fork outlasts only a scheduler's warning.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


class Signals:
    """Owns the handlers during one run, and gives the earlier ones back."""

    sigterm_exit: ClassVar[type[SystemExit]] = SystemExit
    """What SIGTERM raises. `replace_lightning` puts in the subclass that programs for Lightning catch."""

    def __init__(self, before_exit: Callable[[], None], *, needs_agreement: bool) -> None:
        self.before_exit = before_exit
        """Saves what an orderly stop should leave behind."""
        self.received = 0
        """The number of the signal that has asked the run to stop."""
        self.caught_here = 0
        """The one that this process got. With `needs_agreement`, it counts as received only after the ranks' vote."""
        self.orderly_exit: SystemExit | None = None
        """What `stop` has raised. On several ranks it is no failure, since all of them raise it."""
        self._needs_agreement = needs_agreement
        self._first_caught: dict[int, float] = {}
        """When each signal first came, to tell an echo from a second request."""
        self._can_wait = False
        self._earlier_handlers: dict[int, Any] = {}
        self._process = os.getpid()
        self._output = GuardedOutput()

    def __enter__(self) -> None:
        self._output.start()
        if threading.current_thread() is not threading.main_thread():
            return
        unhandled = [number for number in _IF_UNHANDLED if signal.getsignal(number) is signal.SIG_DFL]
        standing_by = [number for number in _ALL_SIGNALS if isinstance(signal.getsignal(number), Standby)]
        for number in (*_INSISTENT, *unhandled, *standing_by):
            earlier = signal.getsignal(number)
            # `None` is a handler that Python could not put back. A run inside another leaves stopping to the outer.
            if earlier not in (None, signal.SIG_IGN) and not isinstance(earlier, Signals):
                self._earlier_handlers[number] = earlier
                signal.signal(number, self)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._output.end()
        self._give_back()
        if (self.received or self.caught_here) and kind is None:  # It came after the last boundary.
            raise self._as_exit()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        """Handle a signal: note it for the next batch boundary, or exit at once if the run cannot wait for that."""
        if os.getpid() != self._process:
            self._in_forked_child(number)
            return
        now = time.monotonic()
        if number in self._first_caught:
            if number not in _INSISTENT or now - self._first_caught[number] < _ECHO_SECONDS:
                return
            raise SystemExit(128 + number)
        self._first_caught[number] = now
        if self.caught_here:  # SIGTERM after a scheduler's warning still leaves time to save.
            return
        self.caught_here = number
        self._output.hurry()
        if not self._needs_agreement:
            self.received = number
        if not self._can_wait:
            raise self._as_exit()
        # A signal to the whole group kills loader workers, which torch would report by raising inside the step.
        if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            self._earlier_handlers[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        again = " Send it again to stop at once." if number in _INSISTENT else ""
        message = f"\n{signal.Signals(number).name}: stopping after this batch.{again}\n"
        with suppress(OSError):
            os.write(2, message.encode())  # `print` fails if it is what the signal interrupted.

    def wait_for_boundaries(self) -> None:
        """Have signals wait for a batch boundary, since there is work to lose now. Until then, they stop at once."""
        self._can_wait = True
        for number, earlier in list(self._earlier_handlers.items()):
            if isinstance(earlier, Standby) and earlier.has_come:
                earlier.has_come = False
                self(number, None)

    def count_votes(self, caught: list[int]) -> None:
        """Take in the signal that each rank has caught, or 0. All ranks then stop for the same one."""
        self.received = max(caught)
        if self.received and not self.caught_here:
            self._output.hurry()

    def stop_if_received(self) -> None:
        if self.received:
            self.stop()

    def stop(self) -> NoReturn:
        """End the run at this batch boundary."""
        self.before_exit()
        self.orderly_exit = self._as_exit()
        raise self.orderly_exit

    @contextmanager
    def stopping_on_casualties(self) -> Iterator[None]:
        """Stop in order after an error that the signal caused, by ending loader workers or the reader of a pipe."""
        try:
            yield
        except Exception as error:
            if not (self.received and (self.killed_workers(error) or isinstance(error, BrokenPipeError))):
                raise
            self.stop()

    def killed_workers(self, error: Exception) -> bool:
        """Whether this comes from loader workers that the signal hit too, while they were awaited or handing over."""
        modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__))
        in_handover = isinstance(error, EOFError | OSError) and "multiprocessing.queues" in modules
        return bool(self.caught_here) and (in_handover or str(error).startswith("DataLoader worker"))

    def _as_exit(self) -> SystemExit:
        """Return the exception that ends the process, with the status that a shell reports for the signal."""
        number = self.received or self.caught_here
        if number == signal.SIGTERM:
            return self.sigterm_exit(128 + number)
        return SystemExit(128 + number)

    def _in_forked_child(self, number: int) -> None:
        """Handle a signal in a child that has only inherited this handler.

        A loader worker outlasts what it can, so that the batch is finished. Any other child gets the earlier handler.
        """
        if number == signal.SIGTERM or get_worker_info() is None:
            self._give_back()
            signal.raise_signal(number)

    def _give_back(self) -> None:
        while self._earlier_handlers:
            signal.signal(*self._earlier_handlers.popitem())
