"""Runs the profiler's background work where the program does not meet it."""

import _thread
import os
import signal
from collections.abc import Callable

_ALL_SIGNALS = signal.valid_signals()  # Listing them takes longer than starting a thread.


class HiddenThread:
    """A daemon thread that `threading` does not list, so a program that joins all its threads does not wait for it.

    It blocks every signal, so that each goes to one of the program's own threads. `work` must not call
    `threading.current_thread`, which would put the thread on that list.
    """

    def __init__(self, work: Callable[[], None]) -> None:
        self._process = os.getpid()
        self._running = _thread.allocate_lock()
        self._running.acquire()
        self._identity = _thread.start_new_thread(self._run, (work,))

    def _run(self, work: Callable[[], None]) -> None:
        try:
            if hasattr(signal, "pthread_sigmask"):
                signal.pthread_sigmask(signal.SIG_BLOCK, _ALL_SIGNALS)
            work()
        finally:
            self._running.release()

    def join(self) -> None:
        """Wait for its end. A forked process does not have the thread, so returns at once."""
        if os.getpid() == self._process and _thread.get_ident() != self._identity:
            with self._running:
                pass
