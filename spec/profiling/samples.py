"""Adds up the sampler's looks at the stack, and shares each row's self time out among them."""

import linecache
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from spec.profiling.layers import Layer
from spec.profiling.places import short_place
from spec.profiling.record import Spot
from spec.profiling.rows import EVALUATION_SPAN, Row, RowPath
from spec.profiling.stacks import Stack, StackEntry

LEAST_SAMPLES = 3
"""Nothing is said of a place that was seen less often."""
_MOST_SIGHTS = 4000
_MOST_SPOTS = 300
_LONGEST_SOURCE = 200


class Line(NamedTuple):
    filename: str
    number: int
    function: str

    @property
    def place(self) -> str:
        return short_place(self.filename, self.number)


class Part(NamedTuple):
    """Work within a span that belongs to another phase. Only the samples tell of it, and they give it a row."""

    row: str
    phase: str = ""
    """Unless the row's name tells it."""


class Sight(NamedTuple):
    """What one sample has found. Equal ones are counted together."""

    path: RowPath
    part: Part | None = None
    line: Line | None = None
    caller: Line | None = None
    layer: Layer | None = None

    @property
    def own_path(self) -> RowPath:
        return self.path if self.part is None else (*self.path, self.part.row)


class _Weight(NamedTuple):
    samples: int = 0
    seconds: float = 0.0
    """The time that they stand for, since samples become rarer."""

    def plus(self, other: "_Weight") -> "_Weight":
        return _Weight(self.samples + other.samples, self.seconds + other.seconds)


class Shares(NamedTuple):
    """What the samples add to a profile."""

    rows: list[Row]
    """With a row for each `Part`, taken out of the self time around it."""
    phases: dict[str, str]
    """Those of the added rows, as in `ProfileRecord.phases`."""
    spots: list[Spot]
    lines: dict[str, str]


def sight_of(stack: Stack, path: RowPath, part: Part | None) -> Sight:
    """Return what to keep of a stack: its innermost telling line, the line that called that function, and the layer."""
    if stack.is_in_watcher:
        return Sight(path, part)
    calls = stack.telling_calls()
    line = _line_of(calls[0]) if calls else None
    caller = _line_of(calls[1]) if len(calls) > 1 else None
    return Sight(path, part, line, caller, stack.layer)


def _line_of(call: StackEntry) -> Line:
    return Line(call.code.co_filename, call.line, call.code.co_name)


class Samples:
    """A bounded count of sights. One thread adds to it, and any may read."""

    def __init__(self) -> None:
        self._settled: dict[Sight, _Weight] = {}
        self._unsettled: dict[Sight, _Weight] = {}
        self._unsettled_since = 0.0

    def add(self, sight: Sight, seconds: float, now: float) -> None:
        if not self._unsettled:
            self._unsettled_since = now
        _add(self._unsettled, sight, _Weight(1, seconds))

    def settle(self) -> None:
        """Say that a span has started since the samples so far, which were therefore part of the run."""
        unsettled = self._unsettled
        self._unsettled = {}
        for sight, weight in unsettled.items():
            _add(self._settled, sight, weight)

    def forget_after(self, moment: float) -> None:
        """Drop the samples since a time at which, as it has turned out, the run had ended."""
        if self._unsettled_since > moment:
            self._unsettled = {}

    def shares(self, rows: Sequence[Row], rename: Callable[[str], str]) -> Shares:
        weights = self._settled.copy()
        for sight, weight in self._unsettled.copy().items():
            _add(weights, sight, weight)
        weights = _in_self_times(_without_rare_parts(weights), rows)
        spots = _spots(weights, rename)
        parts = [sight.part for sight in weights if sight.part]
        phases = {f"span {part.row}": part.phase for part in parts if part.phase}
        return Shares(list(_with_parts(rows, weights)), phases, spots[:_MOST_SPOTS], _busiest_lines(spots))


def _add(weights: dict[Sight, _Weight], sight: Sight, weight: _Weight) -> None:
    if sight not in weights and len(weights) >= _MOST_SIGHTS:
        sight = Sight(sight.path)
    weights[sight] = weights.get(sight, _Weight()).plus(weight)


def _without_rare_parts(weights: Mapping[Sight, _Weight]) -> dict[Sight, _Weight]:
    """Give a part's samples back to their span if they are few there, since one alone would take all of its time."""
    samples: Counter[RowPath] = Counter()
    for sight, weight in weights.items():
        samples[sight.own_path] += weight.samples
    kept: dict[Sight, _Weight] = {}
    for sight, weight in weights.items():
        is_rare = samples[sight.own_path] < LEAST_SAMPLES
        _add(kept, sight._replace(part=None) if is_rare else sight, weight)
    return kept


def _in_self_times(weights: Mapping[Sight, _Weight], rows: Iterable[Row]) -> dict[Sight, _Weight]:
    """Scale the samples of each span so that they add up to its measured self time."""
    measured: defaultdict[RowPath, float] = defaultdict(float)
    for row in rows:
        measured[row.path] += row.self_time
    sampled: defaultdict[RowPath, float] = defaultdict(float)
    for sight, weight in weights.items():
        sampled[sight.path] += weight.seconds
    return {
        sight: _Weight(weight.samples, measured[sight.path] * weight.seconds / sampled[sight.path])
        for sight, weight in weights.items()
        if measured[sight.path]
    }


def _with_parts(rows: Iterable[Row], weights: Mapping[Sight, _Weight]) -> Iterator[Row]:
    parts: dict[RowPath, defaultdict[RowPath, float]] = {}
    for sight, weight in weights.items():
        if sight.part is not None:
            parts.setdefault(sight.path, defaultdict(float))[sight.own_path] += weight.seconds
    for row in rows:
        if row.path not in parts:
            yield row
            continue
        left = max(0.0, row.self_time - sum(parts[row.path].values()))
        yield replace(row, self_time=left, warm_up=min(row.warm_up, left))
        for path, seconds in parts[row.path].items():
            yield Row(path, 0, seconds, seconds, 0.0, 0.0, {})


def _spots(weights: Mapping[Sight, _Weight], rename: Callable[[str], str]) -> list[Spot]:
    """Return the spots under their rows' final names, the longest first."""
    merged: dict[Sight, _Weight] = {}
    for sight, weight in weights.items():
        path = tuple(rename(name) for name in sight.own_path if name != EVALUATION_SPAN)
        _add(merged, sight._replace(path=path, part=None), weight)
    spots = [_spot(sight, weight) for sight, weight in merged.items() if sight.path]
    return sorted(spots, key=lambda spot: -spot.seconds)


def _spot(sight: Sight, weight: _Weight) -> Spot:
    spot = Spot(sight.path, weight.seconds, weight.samples)
    if line := sight.line:
        source = linecache.getline(line.filename, line.number).strip()[:_LONGEST_SOURCE]
        spot = spot._replace(place=line.place, function=line.function, source=source)
    if caller := sight.caller:
        spot = spot._replace(called_at=caller.place)
    if layer := sight.layer:
        spot = spot._replace(layer=layer.path, layer_class=layer.kind)
    return spot


def _busiest_lines(spots: Iterable[Spot]) -> dict[str, str]:
    """Return, for each row, the line that held most of its time, if one did."""
    of_row: defaultdict[str, float] = defaultdict(float)
    of_line: defaultdict[tuple[str, str], _Weight] = defaultdict(_Weight)
    for spot in spots:
        of_row[spot.path[-1]] += spot.seconds
        if spot.place:
            key = spot.path[-1], f"{spot.place} in {spot.function}"
            of_line[key] = of_line[key].plus(_Weight(spot.samples, spot.seconds))
    return {
        row: line
        for (row, line), weight in of_line.items()
        if weight.samples >= LEAST_SAMPLES and weight.seconds > of_row[row] / 2
    }
