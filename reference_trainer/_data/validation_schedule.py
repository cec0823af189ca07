"""After which training batches there is a validation."""

import math
import time
from datetime import timedelta

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.stopping import Stopping
from reference_trainer._data.training import TrainingData


class ValidationSchedule:
    """Applies `val_check_interval` and `check_val_every_n_epoch`."""

    def __init__(self, data: TrainingData, stopping: Stopping) -> None:
        self.is_enabled = False
        self._data = data
        self._stopping = stopping
        self._settings = stopping.settings
        self._position = stopping.position
        self._ranks = stopping.ranks
        self._interval = math.inf
        """In batches; infinite for once, at the end of the epoch."""
        self._validated_at = time.monotonic()

    def enable(self) -> None:
        self.is_enabled = True
        if self._data.feed is not None:  # A hook has turned it on after the epoch was planned.
            self.plan_epoch(can_validate=True)

    def restart_clock(self) -> None:
        self._validated_at = time.monotonic()

    def plan_epoch(self, can_validate: bool) -> None:
        """Turn `val_check_interval` into a number of this epoch's batches."""
        interval = self._settings.val_check_interval
        count = self._data.count
        if not can_validate or isinstance(interval, timedelta) or (isinstance(interval, float) and interval == 1):
            self._interval = math.inf
        elif isinstance(interval, int):
            if interval > count and self._settings.check_val_every_n_epoch is not None:
                raise MisconfigurationException(
                    f"`val_check_interval={interval}` is more than the {count} batches of an epoch. Lower it, "
                    "or set `check_val_every_n_epoch=None` to count batches across epochs."
                )
            self._interval = interval
        elif count == math.inf:
            raise MisconfigurationException(
                f"`val_check_interval={interval}` is a fraction, but the training loader has no length. "
                "Give a number of batches."
            )
        else:
            self._interval = max(1, int(count * interval))

    @property
    def batches_between(self) -> float | None:
        """The number of training batches from one validation to the next.

        Infinite for the end of an epoch whose length is unknown, and `None` if the clock decides.
        """
        if isinstance(self._settings.val_check_interval, timedelta):
            return None
        return self._data.count if self._interval == math.inf else self._interval

    def includes_this_epoch(self) -> bool:
        return self.is_enabled and (self._position.epoch + 1) % (self._settings.check_val_every_n_epoch or 1) == 0

    def is_due(self) -> bool:
        """Whether a validation follows the latest batch."""
        settings = self._settings
        position = self._position
        if not self.includes_this_epoch():
            return False
        if self._stopping.is_granted():
            return True
        if isinstance(settings.val_check_interval, timedelta):
            is_time = time.monotonic() - self._validated_at >= settings.val_check_interval.total_seconds()
            return self._ranks.on_any("a look at the clock", is_time)
        if self._interval == math.inf:
            return position.last_batch
        elapsed: float = position.batches
        if settings.check_val_every_n_epoch is None:
            elapsed = position.total_batches
        elif position.last_batch and self._data.sized:
            elapsed = self._data.count  # A loader that ends before its length still gets the validation due there.
        return elapsed > 0 and elapsed % self._interval == 0
