"""The figures of a profile.

Durations are counted in logarithmic buckets: quantiles to within 1%, in constant memory, that add up across rows.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

RowPath = tuple[str, ...]
"""The names from one span down to another."""
EVALUATION_SPAN = "[Stage].evaluation"
"""Is open during a pass of validation. It has no row: see `as_shown`."""
_GROWTH = 1.02
"""Bucket `i` holds the durations from `_GROWTH ** i` up to `_GROWTH ** (i + 1)` nanoseconds."""
_LOG_OF_GROWTH = np.log(_GROWTH)


@dataclass(frozen=True)
class Row:
    """The calls of one span name. Times are in seconds.

    Attributes:
        path: The names from the outermost span down to this one. In `rows()`, just the name.
        self_time: The total, less the spans inside.
        first_time: The duration of the first call. It counts in the totals, but not in `p50` and `p95`.
        warm_up: How much more self time the first call took than the later ones did on average.
        evaluation_time: How much of the self time lay in a pass of validation within a training run.
    """

    path: RowPath
    calls: int
    total_time: float
    self_time: float
    first_time: float
    warm_up: float
    _histogram: Mapping[int, int] = field(repr=False, hash=False)
    evaluation_time: float = 0.0

    @property
    def name(self) -> str:
        return self.path[-1]

    @property
    def p50(self) -> float:
        return self._quantile(0.5)

    @property
    def p95(self) -> float:
        return self._quantile(0.95)

    @property
    def histogram(self) -> dict[int, int]:
        """The calls after the first, by bucket, the shortest first."""
        return dict(sorted(self._histogram.items()))

    def _quantile(self, share: float) -> float:
        remaining = share * sum(self._histogram.values())
        for bucket in sorted(self._histogram):
            remaining -= self._histogram[bucket]
            if remaining <= 0:
                return float(_GROWTH ** (bucket + 0.5)) / 1e9
        return self.first_time


def counted(seconds: Sequence[float]) -> Counter[int]:
    """Return how many of the durations fall in each bucket."""
    return Counter(with_durations({}, seconds))


def with_durations(histogram: Mapping[int, int], seconds: Sequence[float]) -> dict[int, int]:
    """Return a copy of a histogram, with these durations counted in."""
    if not seconds:
        return dict(histogram)
    nanoseconds = np.maximum(np.fromiter(seconds, float, len(seconds)) * 1e9, 1)
    counts = np.bincount((np.log(nanoseconds) / _LOG_OF_GROWTH).astype(np.intp))
    (used,) = counts.nonzero()
    added = dict(zip(used.tolist(), counts[used].tolist(), strict=True))
    for bucket, calls in histogram.items():
        added[bucket] = added.get(bucket, 0) + calls
    return added


def by_name(tree: Iterable[Row]) -> list[Row]:
    """Return one row for each name, wherever in the tree it ran, the largest self time first."""
    places = defaultdict(list)
    for row in tree:
        places[row.name].append(row)
    added = (_added_up((name,), rows) for name, rows in places.items())
    return sorted(added, key=lambda row: row.self_time, reverse=True)


def as_shown(tree: Iterable[Row], rename: Callable[[str], str] = str) -> list[Row]:
    """Return the tree under its final names. `EVALUATION_SPAN` becomes the `evaluation_time` of the row around."""
    places = defaultdict(list)
    for row in tree:
        path = row.path
        if EVALUATION_SPAN in path:
            row = replace(row, evaluation_time=row.self_time)
            if row.name == EVALUATION_SPAN:
                row = replace(row, calls=0, total_time=0.0, warm_up=0.0, _histogram={})
            path = tuple(name for name in path if name != EVALUATION_SPAN)
        if path:
            places[tuple(map(rename, path))].append(row)
    order: dict[RowPath, tuple[int, ...]] = {(): ()}
    for index, path in enumerate(places):
        order[path] = (*order[path[:-1]], index)
    return [_added_up(path, places[path]) for path in sorted(places, key=order.__getitem__)]


def _added_up(path: RowPath, rows: list[Row]) -> Row:
    if len(rows) == 1:  # Most spans run at one place, and a summary asks for their sums several times.
        return rows[0] if rows[0].path == path else replace(rows[0], path=path)
    histogram: Counter[int] = Counter()
    for row in rows:
        histogram.update(row.histogram)
    return Row(
        path=path,
        calls=sum(row.calls for row in rows),
        total_time=sum(row.total_time for row in rows),
        self_time=sum(row.self_time for row in rows),
        first_time=rows[0].first_time,
        warm_up=sum(row.warm_up for row in rows),
        _histogram=dict(histogram),
        evaluation_time=sum(row.evaluation_time for row in rows),
    )
