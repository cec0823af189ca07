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
    def rewind_to(self, mark: Mark, until: Mark | None, *, is_restart: bool) -> None:
        """Take back what follows `mark`, up to where another job began, if one has. Do nothing for another log's mark.

        `is_restart` says that the job goes on from its latest state, and has not been rolled back to try otherwise.
        """

    @abstractmethod
    def read_jobs(self) -> dict[str, Any] | None:
        """Return the notes on the log's unfinished jobs, or `None` if no restart would come back to this log."""

    @abstractmethod
    def write_jobs(self, jobs: dict[str, Any]) -> None:
        """Keep those notes with the log. They are plain values."""
