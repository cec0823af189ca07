"""A profile's figures at one moment, apart from the profiler that took them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal

from reference_trainer.profilers.phases import split
from reference_trainer.profilers.rows import Row, by_name

Clock = Literal["host", "cuda"]


class Profile:
    """What `SimpleProfiler.snapshot` and `Profile.load` return.

    The text and file modules are imported on use, so that runs without a profiler do not pay for them.

    Attributes:
        clock: "cuda" if spans were timed with CUDA events, else "host".
        phases: The phase of each custom hook that states one, by the hook's name.
    """

    def __init__(self, tree: Iterable[Row], clock: Clock = "host", *, phases: Mapping[str, str] | None = None) -> None:
        self._tree = tuple(tree)
        self.clock = clock
        self.phases = dict(phases or {})

    @property
    def wall_time(self) -> float:
        """The seconds spent in the outermost spans, which is the sum of all self times."""
        return sum(row.self_time for row in self._tree)

    def tree(self) -> list[Row]:
        """One row for each place at which a span ran, each before the rows inside it."""
        return list(self._tree)

    def rows(self) -> list[Row]:
        """One row for each span name, the largest self time first."""
        return by_name(self._tree)

    def split(self) -> dict[str, float]:
        """The wall time, in seconds for each phase: fetch, transfer, forward, backward and so on."""
        return split(self._tree, self.phases)

    def summary(self) -> str:
        """The split and the rows that matter, in at most 100 columns and 24 lines."""
        from reference_trainer.profilers.summary import summarize

        return summarize(self)

    def compare(self, after: Profile) -> str:
        """What has changed from this profile to `after`, the largest change first."""
        from reference_trainer.profilers.comparison import compare

        return compare(self, after)

    @staticmethod
    def across_ranks(profiles: Sequence[Profile]) -> str:
        """One profile for each rank, in order, side by side: who waits, who is slowest, and in what."""
        from reference_trainer.profilers.ranks import across_ranks

        return across_ranks(profiles)

    def save(self, path: str | os.PathLike[str]) -> None:
        from reference_trainer.profilers.saved import write_profile

        write_profile(self, Path(path).expanduser())

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Profile:
        """Read a saved profile. A file that is not one raises `ValueError`, with the cause."""
        from reference_trainer.profilers.saved import read_profile

        return read_profile(Path(path).expanduser())
