"""A profile's figures at one moment, apart from the profiler that took them."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Literal, NamedTuple, Self

from spec.profiling.phases import Part, phases_by_path, splits
from spec.profiling.rows import Row, RowPath, by_name

Clock = Literal["host", "cuda"]


class Stall(NamedTuple):
    """One call that took far longer than it should."""

    row: str
    seconds: float
    stack: tuple[str, ...]
    """Where it stood, the innermost frame last."""


class Spot(NamedTuple):
    """A place at which samples have found the run. What they could not tell is empty."""

    path: RowPath
    """Of the row."""
    seconds: float
    """Its share of the row's samples, times the row's self time."""
    samples: int
    place: str = ""
    """As `file:line`: the innermost line of the user's or, where a library runs alone, of that library's."""
    function: str = ""
    source: str = ""
    called_at: str = ""
    """The line that called that function."""
    layer: str = ""
    """The path of the innermost module that was being called, starting with the class of the outermost."""
    layer_class: str = ""


class Growth(NamedTuple):
    """The seconds that a row took for each step, early in the run and late."""

    early: float
    late: float


class ProfileRecord:
    """What the summary, the comparisons and the file are made from.

    Attributes:
        clock: "cuda" if spans were timed with CUDA events, else "host".
        phases: The phase of each custom hook that states one, by the hook's name.
        stalls: The longest of each row's stalled calls, the longest first.
        lines: For a row whose time lay mostly on one line of the user's, that line.
        spots: Where the samples found the run, the longest first.
        growth: The rows that took ever longer for a step.
    """

    # For pickles of earlier releases.
    phases: Mapping[str, str] = {}
    stalls: tuple[Stall, ...] = ()
    lines: Mapping[str, str] = {}
    spots: tuple[Spot, ...] = ()
    growth: Mapping[str, Growth] = {}

    def __init__(
        self,
        tree: Iterable[Row],
        clock: Clock = "host",
        *,
        phases: Mapping[str, str] | None = None,
        stalls: Iterable[Stall] = (),
        lines: Mapping[str, str] | None = None,
        spots: Iterable[Spot] = (),
        growth: Mapping[str, Growth] | None = None,
    ) -> None:
        self._tree = tuple(tree)
        self.clock = clock
        self.phases = dict(phases or {})
        self.stalls = tuple(stalls)
        self.lines = dict(lines or {})
        self.spots = tuple(spots)
        self.growth = dict(growth or {})

    @classmethod
    def of(cls, record: "ProfileRecord", tree: Iterable[Row] | None = None) -> Self:
        """Return a record's figures in this class, and with other rows if `tree` is given."""
        return cls(
            record.tree() if tree is None else tree,
            record.clock,
            phases=record.phases,
            stalls=record.stalls,
            lines=record.lines,
            spots=record.spots,
            growth=record.growth,
        )

    @property
    def wall_time(self) -> float:
        """The seconds spent in the outermost spans, which is the sum of all self times."""
        return sum([row.self_time for row in self._tree])

    def tree(self) -> list[Row]:
        """One row for each place at which a span ran, each before the rows inside it."""
        return list(self._tree)

    def rows(self) -> list[Row]:
        """One row for each span name, the largest self time first."""
        return by_name(self._tree)

    def split(self, part: Part | None = None) -> dict[str, float]:
        """The wall time, or its "training" or "evaluation" part, in seconds for each phase."""
        return dict(self._splits[part])

    def phase_at(self, path: RowPath) -> str:
        """The phase of the tree's row with this path."""
        return self._phases_by_path.get(path, "other")

    # A record does not change, and one summary asks for these several times.

    @cached_property
    def _phases_by_path(self) -> dict[RowPath, str]:
        return phases_by_path(self._tree, self.phases)

    @cached_property
    def _splits(self) -> dict[Part | None, dict[str, float]]:
        return splits(self._tree, self._phases_by_path)
