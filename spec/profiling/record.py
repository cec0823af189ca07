"""A profile's figures at one moment, apart from the profiler that took them."""

from collections.abc import Iterable, Mapping
from typing import Literal

from spec.profiling.phases import split
from spec.profiling.rows import Row, by_name

Clock = Literal["host", "cuda"]


class ProfileRecord:
    """What the summary, the comparisons and the file are made from.

    Attributes:
        clock: "cuda" if spans were timed with CUDA events, else "host".
        phases: The phase of each custom hook that states one, by the hook's name.
    """

    phases: Mapping[str, str] = {}  # For pickles of release 0.1.0.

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
