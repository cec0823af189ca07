"""Messages for the first rank that need no collective, and so can be sent and awaited on any thread."""

import pickle
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from reference_trainer._distributed import watch


class Mail:
    """`has_failed` tells whether the job has, after which a message that is missing may never come."""

    def __init__(self, store: dist.Store, timeout: timedelta, has_failed: Callable[[], bool]) -> None:
        self._store = store
        self._timeout = timeout
        self._has_failed = has_failed

    def post(self, subject: str, rank: int, message: object) -> None:
        self._store.set(f"mail/{subject}/{rank}", pickle.dumps(message))  # type: ignore[arg-type]

    def collect(self, subject: str, rank: int) -> Any:
        """Wait for that rank's message. The store's own `wait` would hold up its other users."""
        key = f"mail/{subject}/{rank}"
        deadline = time.monotonic() + self._timeout.total_seconds()
        while not self._store.check([key]):
            if self._has_failed():
                deadline = min(deadline, time.monotonic() + watch.GRACE / 2)
            if time.monotonic() > deadline:
                raise TimeoutError(f"Rank {rank} has failed, or takes longer than {self._timeout}.")
            time.sleep(0.005)
        message = pickle.loads(self._store.get(key))
        self._store.delete_key(key)
        return message
