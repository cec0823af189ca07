"""A profile on one screen."""

from collections import defaultdict
from collections.abc import Iterator

from spec.profiling.phases import is_sampled, is_trainers
from spec.profiling.record import ProfileRecord
from spec.profiling.rows import Row
from spec.profiling.text import WIDTH, count, cut, duration, fitted, fitted_apart, paragraph, wrapped
from spec.profiling.verdict import verdict

_MOST_LINES = 24
_LEAST_SHARE = 0.002
_NAME = 52
_DEEPEST_INDENT = 6
_MOST_STALLS = 3


def summarize(profile: ProfileRecord) -> str:
    tree = profile.tree()
    if not tree:
        return ""
    wall = profile.wall_time or 1.0
    clock = ", timed with CUDA events" if profile.clock == "cuda" else ""
    finding, advice, hot_spots = verdict(profile)
    phase_width = max((len(spot.phase) for spot in hot_spots), default=0)
    lines = [
        *paragraph(f"Profile of {duration(profile.wall_time)}{clock}: {finding}", 3),
        *paragraph(f"Next: {advice}", 2),
        *(cut(f"{spot.seconds / wall:>5.0%} {spot.phase:<{phase_width}}  {spot.description}") for spot in hot_spots),
        *wrapped([f"{phase} {seconds / wall:.1%}" for phase, seconds in profile.split().items()]),
        *_training_and_evaluation(profile, wall),
        "",
        _line("Span", "Calls", "Total", "Self", "Self%", "p50", "p95"),
    ]
    shown = _worth_showing(tree, wall, _MOST_LINES - len(lines) - 3)
    nested = [("  " * min(depth, _DEEPEST_INDENT), row) for depth, row in _nested(shown)]
    names = [row.name for row in shown.values()]
    names_at = {indent: fitted_apart(names, _NAME - len(indent)) for indent in {indent for indent, _ in nested}}
    for indent, row in nested:
        own = (duration(row.total_time), duration(row.self_time), f"{row.self_time / wall:.1%}")
        name = indent + names_at[indent][row.name]
        if is_sampled(row.name):
            lines.append(_line(name, "", *own, "", ""))
        else:
            lines.append(_line(name, count(row.calls), *own, duration(row.p50), duration(row.p95)))
    if folded := [row for row in tree if row.path not in shown]:
        seconds = sum(row.self_time for row in folded)
        calls = sum(row.calls for row in folded)
        label = f"({len(folded)} idle or small rows)"
        lines.append(_line(label, count(calls), "", duration(seconds), f"{seconds / wall:.1%}", "", ""))
    lines += ["", _warm_up(tree, wall)]
    for stall in profile.stalls[:_MOST_STALLS]:
        lines += ["", *paragraph(f"Stall: one call of {stall.row} took {duration(stall.seconds)}, at", 2)]
        lines += [fitted(f"  {frame}", WIDTH).rstrip() for frame in stall.stack]
    return "\n".join(lines)


def _training_and_evaluation(profile: ProfileRecord, wall: float) -> Iterator[str]:
    splits = {"Training": profile.split("training"), "Evaluation": profile.split("evaluation")}
    for title, split in splits.items():
        largest = sorted(filter(split.get, split), key=lambda phase: -split[phase])[:4]
        if largest and (title == "Evaluation" or any(splits["Evaluation"].values())):
            whole = f"{title:<10} {duration(sum(split.values())):>7} {sum(split.values()) / wall:>6.1%}"
            yield f"{whole}: {', '.join(f'{phase} {split[phase] / wall:.1%}' for phase in largest)}"


def _line(name: str, calls: str, total: str, own: str, share: str, p50: str, p95: str) -> str:
    return f"{fitted(name, _NAME)} {calls:>8} {total:>7} {own:>7} {share:>6} {p50:>7} {p95:>7}".rstrip()


def _worth_showing(tree: list[Row], wall: float, room: int) -> dict[tuple[str, ...], Row]:
    """Choose the rows of the summary.

    The largest self times come first, then the outermost spans and the user's own, then what else has room.
    """
    large = [row for row in sorted(tree, key=lambda row: -row.self_time) if row.self_time >= _LEAST_SHARE * wall]
    by_total = sorted(tree, key=lambda row: -row.total_time)
    asked_for = [row for row in by_total if _is_outermost(row, wall) or not is_trainers(row.name)]
    ranked = {row.path: row for row in (*large[: room * 2 // 3], *asked_for, *large)}
    return dict(list(ranked.items())[:room])


def _is_outermost(row: Row, wall: float) -> bool:
    if len(row.path) > 1:
        return False
    return not (row.name.startswith("[Dataset]") and row.total_time < wall / 20)


def _nested(shown: dict[tuple[str, ...], Row]) -> Iterator[tuple[int, Row]]:
    """Put each row under the nearest shown row around it, with its depth, the longest first."""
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


def _warm_up(tree: list[Row], wall: float) -> str:
    of_name: defaultdict[str, float] = defaultdict(float)
    for row in tree:
        if row.warm_up:
            of_name[row.name] += row.warm_up
    seconds = sum(of_name.values())
    line = f"Warm-up in first calls: {duration(seconds)} ({seconds / wall:.1%})"
    if not seconds:
        return line
    most = max(of_name, key=of_name.__getitem__)
    return f"{line}, {duration(of_name[most])} of it in {fitted(most, 41)}".rstrip()
