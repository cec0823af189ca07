"""A profile on one screen."""

from collections import defaultdict
from collections.abc import Iterator

from spec.profiling.phases import is_trainers
from spec.profiling.record import ProfileRecord
from spec.profiling.rows import Row
from spec.profiling.text import count, duration, fitted, wrapped

_MOST_ROWS = 16
_LEAST_SHARE = 0.002
_NAME = 52
_DEEPEST_INDENT = 6


def summarize(profile: ProfileRecord) -> str:
    tree = profile.tree()
    if not tree:
        return ""
    wall = profile.wall_time or 1.0
    shown = _worth_showing(tree, wall)
    clock = ", timed with CUDA events" if profile.clock == "cuda" else ""
    lines = [
        f"Profile of {duration(profile.wall_time)}{clock}",
        *wrapped([f"{phase} {seconds / wall:.1%}" for phase, seconds in profile.split().items()]),
        "",
        _line("Span", "Calls", "Total", "Self", "Self%", "p50", "p95"),
    ]
    for depth, row in _nested(shown):
        own = (duration(row.total_time), duration(row.self_time), f"{row.self_time / wall:.1%}")
        name = "  " * min(depth, _DEEPEST_INDENT) + row.name
        lines.append(_line(name, count(row.calls), *own, duration(row.p50), duration(row.p95)))
    if folded := [row for row in tree if row.path not in shown]:
        seconds, calls = sum(row.self_time for row in folded), sum(row.calls for row in folded)
        label = f"({len(folded)} idle or small rows, all in profiler.rows())"
        lines.append(_line(label, count(calls), "", duration(seconds), f"{seconds / wall:.1%}", "", ""))
    return "\n".join([*lines, "", _warm_up(profile.rows(), wall)])


def _line(name: str, calls: str, total: str, own: str, share: str, p50: str, p95: str) -> str:
    return f"{fitted(name, _NAME)} {calls:>8} {total:>7} {own:>7} {share:>6} {p50:>7} {p95:>7}".rstrip()


def _worth_showing(tree: list[Row], wall: float) -> dict[tuple[str, ...], Row]:
    """The largest self times come first, then the entry points and the user's own spans, then what else has room."""
    large = [row for row in sorted(tree, key=lambda row: -row.self_time) if row.self_time >= _LEAST_SHARE * wall]
    by_total = sorted(tree, key=lambda row: -row.total_time)
    asked_for = [row for row in by_total if len(row.path) == 1 or not is_trainers(row.name)]
    ranked = {row.path: row for row in (*large[: _MOST_ROWS // 2], *asked_for, *large)}
    return dict(list(ranked.items())[:_MOST_ROWS])


def _nested(shown: dict[tuple[str, ...], Row]) -> Iterator[tuple[int, Row]]:
    """Each row with its depth, under the nearest shown row around it, the longest first."""
    inside = defaultdict(list)
    for row in sorted(shown.values(), key=lambda row: -row.total_time):
        outer = row.path[:-1]
        while outer and outer not in shown:
            outer = outer[:-1]
        inside[outer].append(row)

    def below(path: tuple[str, ...], depth: int) -> Iterator[tuple[int, Row]]:
        for row in inside[path]:
            yield depth, row
            yield from below(row.path, depth + 1)

    return below((), 0)


def _warm_up(rows: list[Row], wall: float) -> str:
    seconds, most = sum(row.warm_up for row in rows), max(rows, key=lambda row: row.warm_up)
    line = f"Warm-up in first calls: {duration(seconds)} ({seconds / wall:.1%})"
    return f"{line}, {duration(most.warm_up)} of it in {fitted(most.name, 41)}".rstrip() if seconds else line
