"""Turns SIGTERM and SIGINT into a request to stop at the next batch boundary."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
import traceback
from contextlib import suppress
from types import FrameType
from typing import Any

from torch.utils.data import get_worker_info


class Signals:
    """Owns the handlers during one run, and gives the earlier ones back."""

    def __init__(self) -> None:
        self.received = 0
        """The number of the signal that has asked the run to stop."""
        self.heard = 0
        """The one that this process got. With `needs_agreement`, it counts as received only after the ranks' vote."""
        self.needs_agreement = False
        self._heard_at = -math.inf
        self.can_wait = False
        """Set once there is work to lose. Until then a signal stops the run at once."""
        self._earlier: dict[int, Any] = {}
        self._process = os.getpid()

    def __enter__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        for number in (signal.SIGTERM, signal.SIGINT):
            earlier = signal.getsignal(number)
            # `None` is a handler that Python could not put back. A run inside another leaves stopping to the outer.
            if earlier not in (None, signal.SIG_IGN) and not isinstance(earlier, Signals):
                self._earlier[number] = earlier
                signal.signal(number, self)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._give_back()
        if (self.received or self.heard) and kind is None:  # It came after the last boundary.
            raise self.as_exit()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:
            self._in_forked_child(number)
            return
        if self.needs_agreement and time.monotonic() - self._heard_at < 1:
            return  # A scheduler signals both this rank and its launcher, which passes the signal on.
        is_second, self.heard, self._heard_at = bool(self.heard), number, time.monotonic()
        if not self.needs_agreement:
            self.received = number
        if is_second or not self.can_wait:
            raise self.as_exit()
        # A signal to the whole group kills loader workers, which torch would report by raising inside the step.
        if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            self._earlier[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        message = f"\n{signal.Signals(number).name}: stopping after this batch. Send it again to stop at once.\n"
        with suppress(OSError):
            os.write(2, message.encode())  # `print` fails if it is what the signal interrupted.

    def killed_workers(self, error: Exception) -> bool:
        """Whether this comes from loader workers that the signal hit too, while they were awaited or handing over."""
        modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__))
        in_handover = isinstance(error, EOFError | OSError) and "multiprocessing.queues" in modules
        return bool(self.heard) and (in_handover or str(error).startswith("DataLoader worker"))

    def as_exit(self) -> SystemExit:
        """With the status that a shell reports for the signal."""
        return SystemExit(128 + (self.received or self.heard))

    def _in_forked_child(self, number: int) -> None:
        """It only inherited the handler. A loader worker outlasts Ctrl-C, so that the batch can be finished."""
        if number != signal.SIGINT or get_worker_info() is None:
            self._give_back()
            signal.raise_signal(number)

    def _give_back(self) -> None:
        while self._earlier:
            signal.signal(*self._earlier.popitem())
