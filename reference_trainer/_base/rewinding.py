"""What a logger needs so that its log holds each value once, however often the job is restarted."""

from abc import ABC, abstractmethod
from typing import Any

Mark = dict[str, Any]
"""How far a log had come, as plain values. A checkpoint holds one for each logger."""


class Rewindable(ABC):
    """A job that is restarted does again all that followed its checkpoint, so the rows since then have to go."""

    @abstractmethod
    def mark_position(self, *, durable: bool) -> Mark | None:
        """Return where the log stands, if it has been opened. With `durable`, make all up to there outlast a crash."""

    @abstractmethod
    def rewind_to(self, mark: Mark, *, is_restart: bool) -> None:
        """Take back what follows `mark`. Do nothing if that is another log's.

        `is_restart` says that the job goes on from its latest state, and has not been rolled back to try otherwise.
        """

    @abstractmethod
    def read_starts(self) -> dict[str, Mark] | None:
        """Return where each unfinished job began in this log, or `None` if no restart would come back to the log."""

    @abstractmethod
    def write_starts(self, starts: dict[str, Mark]) -> None:
        """Keep them with the log, for a job that dies before it has a checkpoint."""
