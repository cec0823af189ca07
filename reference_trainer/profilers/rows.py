"""The figures of a profile."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from reference_trainer.profilers.histogram import quantile


@dataclass(frozen=True)
class Row:
    """The calls of one span name. Times are in seconds.

    Attributes:
        path: The names from the outermost span down to this one. In `rows()`, just the name.
        self_time: The total, less the spans inside.
        first_time: The duration of the first call. It counts in the totals, but not in `p50` and `p95`.
        warm_up: How much more self time the first call took than the later ones did on average.
    """

    path: tuple[str, ...]
    calls: int
    total_time: float
    self_time: float
    first_time: float
    warm_up: float
    _histogram: Mapping[int, int] = field(repr=False, hash=False)

    @property
    def name(self) -> str:
        return self.path[-1]

    @property
    def p50(self) -> float:
        return quantile(self._histogram, 0.5, if_empty=self.first_time)

    @property
    def p95(self) -> float:
        return quantile(self._histogram, 0.95, if_empty=self.first_time)


def by_name(tree: Iterable[Row]) -> list[Row]:
    """One row for each name, wherever in the tree it ran, the largest self time first."""
    places = defaultdict(list)
    for row in tree:
        places[row.name].append(row)
    return sorted(map(_added_up, places.values()), key=lambda row: row.self_time, reverse=True)


def _added_up(rows: list[Row]) -> Row:
    histogram: Counter[int] = Counter()
    for row in rows:
        histogram.update(row._histogram)
    return Row(
        path=(rows[0].name,),
        calls=sum(row.calls for row in rows),
        total_time=sum(row.total_time for row in rows),
        self_time=sum(row.self_time for row in rows),
        first_time=rows[0].first_time,
        warm_up=sum(row.warm_up for row in rows),
        _histogram=histogram,
    )
