"""The base class of loggers."""

from abc import ABC, abstractmethod
from typing import Any


class Logger(ABC):
    """Receives what `self.log` records. Only `log_metrics` has to be defined."""

    @property
    def name(self) -> str | None:
        return None

    @property
    def version(self) -> int | str | None:
        return None

    @abstractmethod
    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        """Take one row. The trainer passes both arguments by keyword."""

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:  # noqa: B027 (optional)
        """Take a run's hyperparameters."""

    def save(self) -> None:  # noqa: B027 (optional)
        """Called after each row."""

    def finalize(self, status: str) -> None:
        """An entry point is over, with the status `success` or `failed`."""
        self.save()
