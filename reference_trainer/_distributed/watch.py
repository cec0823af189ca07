"""What ranks tell each other through the rendezvous store, since it needs no collective: failures and progress."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import torch.distributed as dist

INTERVAL = 0.5
GRACE = 10.0
"""Seconds that a rank gets after a failure to leave its process groups, and so to clean up."""

Position = tuple[int, int]
"""How many meetings a rank has come to, and how many other collectives it has begun since the latest."""


class Watch:
    """A thread that goes on when the rank is stuck in a collective.

    After a failure it calls `interrupt`, and ends the process unless it is stopped in time.
    """

    def __init__(
        self, store: dist.Store, rank: int, size: int, position: Callable[[], Position], interrupt: Callable[[], None]
    ) -> None:
        self.failure: str | None = None
        """The job's first, once it has been seen."""
        self.active = False
        """Between entry points, the store's host is free to exit."""
        self._store = store
        self._rank = rank
        self._size = size
        self._position = position
        self._interrupt = interrupt
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="watch ranks", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(GRACE)

    def report(self, failure: str) -> str:
        """Record a failure unless another came first, and return the first."""
        with suppress(RuntimeError):
            return self._store.compare_set("failure", "", failure).decode()
        return self.failure or failure

    def rank_ahead_of(self, own: Position) -> int | None:
        """A rank that has not come to this meeting, because it is in a collective that this one went past."""
        for rank in range(self._size):
            if rank != self._rank and self._store.check([f"position/{rank}"]):
                meetings, collectives = map(int, self._store.get(f"position/{rank}").split())
                if meetings == own[0] and collectives > own[1]:
                    return rank
        return None

    def _run(self) -> None:
        """Publish this rank's position and look for a failure, then see to it that a failure ends the process."""
        previous = published = None
        while self.failure is None and not self._stopped.wait(INTERVAL):
            if not self.active:
                continue
            try:
                position = self._position()
                if position == previous != published:  # A rank that is getting on has nothing to say.
                    self._store.set(f"position/{self._rank}", "{} {}".format(*position))
                    published = position
                previous = position
                if self._store.check(["failure"]):
                    self.failure = self._store.get("failure").decode()
            except RuntimeError as error:
                if self.active:
                    self.failure = f"The process that hosts the job's rendezvous is gone: {error}"
        if self.active and not self._stopped.is_set():  # In a thread of its own, since it may get stuck too.
            threading.Thread(target=self._interrupt, name="abort collectives", daemon=True).start()
        while not self._stopped.wait(GRACE):
            if self.active:
                exit_now(f"{self.failure}\nRank {self._rank} is still stuck after {GRACE:g} seconds, and ends here.")


def exit_now(reason: str, status: int = 1) -> NoReturn:
    """Print the reason and end the process, without exit handlers and from any thread."""
    with suppress(OSError, ValueError):
        print(reason, file=sys.stderr, flush=True)
        sys.stdout.flush()
    os._exit(status)
