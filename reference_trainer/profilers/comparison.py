"""Two profiles side by side."""

from reference_trainer.profilers.profile import Profile
from reference_trainer.profilers.rows import Row
from reference_trainer.profilers.text import count, duration, fitted

_MOST_ROWS = 8
_NAME = 52


def compare(before: Profile, after: Profile) -> str:
    lines = [_line("Phase", "Before", "After", "Change"), _times("whole run", before.wall_time, after.wall_time)]
    earlier, later = before.split(), after.split()
    for split in (earlier, later):
        split.setdefault("waiting", 0.0)
    lines += [_times(f"  {phase}", earlier[phase], later[phase]) for phase in earlier if earlier[phase] or later[phase]]

    old, new = ({row.name: row for row in profile.rows()} for profile in (before, after))
    names = sorted(old | new, key=lambda name: -abs(_self_time(new.get(name)) - _self_time(old.get(name))))
    lines += ["", _line("Self time", "Before", "After", "Change", "Calls")]
    for name in names[:_MOST_ROWS]:
        first, second = (count(side[name].calls) if name in side else "0" for side in (old, new))
        calls = first if first == second else f"{first} -> {second}"
        lines.append(_times(name, _self_time(old.get(name)), _self_time(new.get(name)), calls))
    if rest := names[_MOST_ROWS:]:
        sums = [sum(_self_time(side.get(name)) for name in rest) for side in (old, new)]
        lines.append(_times(f"({len(rest)} rows that changed less)", sums[0], sums[1]))
    if before.clock != after.clock:
        lines.append("Only one of them was timed with CUDA events, which puts the same work in other rows.")
    return "\n".join(lines)


def _self_time(row: Row | None) -> float:
    return 0.0 if row is None else row.self_time


def _times(name: str, before: float, after: float, calls: str = "") -> str:
    change = ("-" if after < before else "+") + duration(abs(after - before))
    return _line(name, duration(before), duration(after), change, calls)


def _line(name: str, before: str, after: str, change: str, calls: str = "") -> str:
    return f"{fitted(name, _NAME)} {before:>7} {after:>7} {change:>8}  {calls}".rstrip()
