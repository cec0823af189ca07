"""A profile's figures at one moment, apart from the profiler that took them."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from spec.profiling.phases import Part, split
from spec.profiling.rows import Row, by_name

Clock = Literal["host", "cuda"]


class Stall(NamedTuple):
    """One call that took far longer than it should."""

    row: str
    seconds: float
    stack: tuple[str, ...]
    """Where it stood, the innermost frame last."""


class ProfileRecord:
    """What the summary, the comparisons and the file are made from.

    Attributes:
        clock: "cuda" if spans were timed with CUDA events, else "host".
        phases: The phase of each custom hook that states one, by the hook's name.
        stalls: The longest of each row's stalled calls, the longest first.
        lines: For a row whose time lay mostly on one line of the user's, that line.
    """

    # For pickles of release 0.1.0.
    phases: Mapping[str, str] = {}
    stalls: tuple[Stall, ...] = ()
    lines: Mapping[str, str] = {}

    def __init__(
        self,
        tree: Iterable[Row],
        clock: Clock = "host",
        *,
        phases: Mapping[str, str] | None = None,
        stalls: Iterable[Stall] = (),
        lines: Mapping[str, str] | None = None,
    ) -> None:
        self._tree = tuple(tree)
        self.clock = clock
        self.phases = dict(phases or {})
        self.stalls = tuple(stalls)
        self.lines = dict(lines or {})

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

    def split(self, part: Part | None = None) -> dict[str, float]:
        """The wall time, or its "training" or "evaluation" part, in seconds for each phase."""
        return split(self._tree, self.phases, part)
