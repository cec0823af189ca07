"""What came of one part."""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum


class Outcome(StrEnum):
    PASSED = "passed"
    PARTLY_RUN = "partly run"
    SKIPPED = "skipped"
    FAILED = "failed"
    TIMED_OUT = "timed out"
    NOT_RUN = "not run"


@dataclass
class Result:
    passed: int = 0
    failures: list[str] = field(default_factory=list)
    skips: Counter[str] = field(default_factory=Counter)
    """How many tests were skipped, by reason."""
    notes: list[str] = field(default_factory=list)
    """Measured figures, and why the part did not finish."""
    left_out: bool = False
    """Whether only a selection of it was asked for."""
    seconds: float = 0.0
    unfinished: Outcome | None = None

    @property
    def outcome(self):
        if self.unfinished:
            return self.unfinished
        if self.failures:
            return Outcome.FAILED
        if not self.passed:
            return Outcome.SKIPPED
        return Outcome.PARTLY_RUN if self.skips or self.left_out else Outcome.PASSED
