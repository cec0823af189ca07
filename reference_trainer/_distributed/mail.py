"""Messages for the first rank that need no collective, and so can be sent and awaited on any thread."""

import pickle
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from reference_trainer._distributed import watch

SILENCE = 60.0
"""Seconds without a sign of life, after which a rank that owes a message is taken to have been killed."""


class Mail:
    """Carries messages through the job's store.

    `has_failed` tells whether the job has, after which a message that is missing may never come.
    """

    def __init__(self, store: dist.Store, timeout: timedelta, has_failed: Callable[[], bool]) -> None:
        self._store = store
        self._timeout = timeout
        self._has_failed = has_failed

    @contextmanager
    def working(self, rank: int) -> Iterator[None]:
        """Give signs of life during the block, which prepares that rank's message."""
        is_done = threading.Event()

        def give_signs() -> None:
            with suppress(RuntimeError):  # The store's host has gone, which `post` will report.
                while not is_done.wait(SILENCE / 10):
                    self._store.add(f"mail/signs/{rank}", 1)

        thread = threading.Thread(target=give_signs, name="signs of life", daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_done.set()
            thread.join()

    def post(self, subject: str, rank: int, message: object) -> None:
        self._store.set(f"mail/{subject}/{rank}", pickle.dumps(message))  # type: ignore[arg-type]

    def collect(self, subject: str, rank: int) -> Any:
        """Wait for that rank's message. The store's own `wait` would hold up its other users."""
        key = f"mail/{subject}/{rank}"
        deadline = time.monotonic() + self._timeout.total_seconds()
        signs = None
        next_look = time.monotonic()
        while not self._store.check([key]):
            now = time.monotonic()
            if self._has_failed():
                deadline = min(deadline, now + watch.GRACE / 2)
            if now > deadline:
                raise TimeoutError(f"Rank {rank} has failed, or takes longer than {self._timeout}.")
            if now >= next_look:
                earlier = signs
                signs = self._store.add(f"mail/signs/{rank}", 0)
                next_look = now + SILENCE
                if signs == earlier:
                    raise TimeoutError(f"Rank {rank} has given no sign of life for {SILENCE:g} seconds.")
            time.sleep(0.005)
        message = pickle.loads(self._store.get(key))
        self._store.delete_key(key)
        return message
