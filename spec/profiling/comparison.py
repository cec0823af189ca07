"""Profiles side by side: one before and one after a change, or those of a job's ranks."""

from collections.abc import Sequence

from spec.profiling.phases import EXCHANGE_ROW, GATHER_ROW, GATHERED_ROW, WAITING_ROW
from spec.profiling.record import ProfileRecord
from spec.profiling.rows import Row
from spec.profiling.text import count, duration, fitted, fitted_apart

_MOST_ROWS = 8
_NAME = 52
_MOST_RANKS = 12
_MOST_CAUSES = 3
_ROWS_OF_WAITING = (WAITING_ROW, GATHER_ROW, GATHERED_ROW, EXCHANGE_ROW)
_SHOWN = ("fetch", "transfer", "forward", "backward", "optimizer")


def compare(before: ProfileRecord, after: ProfileRecord) -> str:
    lines = [_line("Phase", "Before", "After", "Change"), _times("whole run", before.wall_time, after.wall_time)]
    earlier = before.split()
    later = after.split()
    for phase in earlier | later:
        earlier.setdefault(phase, 0.0)
        later.setdefault(phase, 0.0)
    lines += [_times(f"  {phase}", earlier[phase], later[phase]) for phase in earlier if earlier[phase] or later[phase]]

    old, new = ({row.name: row for row in profile.rows()} for profile in (before, after))
    names = sorted(old | new, key=lambda name: -abs(_self_time(new.get(name)) - _self_time(old.get(name))))
    lines += ["", _line("Self time", "Before", "After", "Change", "Calls")]
    for name, shown in fitted_apart(names[:_MOST_ROWS], _NAME).items():
        first, second = (count(side[name].calls) if name in side else "0" for side in (old, new))
        calls = first if first == second else f"{first} -> {second}"
        lines.append(_times(shown, _self_time(old.get(name)), _self_time(new.get(name)), calls))
    if rest := names[_MOST_ROWS:]:
        sums = [sum(_self_time(side.get(name)) for name in rest) for side in (old, new)]
        lines.append(_times(f"({len(rest)} rows that changed less)", sums[0], sums[1]))
    if before.clock != after.clock:
        lines.append("Only one of them was timed with CUDA events, which puts the same work in other rows.")
    return "\n".join(lines)


def slowdown(before: ProfileRecord, after: ProfileRecord) -> float:
    """Return how much longer the later run took, in percent."""
    if not (before.wall_time and after.wall_time):
        raise ValueError("A profile without any time in it cannot be held to a limit.")
    return 100 * (after.wall_time / before.wall_time - 1)


def _self_time(row: Row | None) -> float:
    return 0.0 if row is None else row.self_time


def _times(name: str, before: float, after: float, calls: str = "") -> str:
    change = ("-" if after < before else "+") + duration(abs(after - before))
    return _line(name, duration(before), duration(after), change, calls)


def _line(name: str, before: str, after: str, change: str, calls: str = "") -> str:
    return f"{fitted(name, _NAME)} {before:>7} {after:>7} {change:>8}  {calls}".rstrip()


def across_ranks(profiles: Sequence[ProfileRecord], *, waits_in_backward: bool = False) -> str:
    """Return the ranks' profiles side by side.

    With `waits_in_backward`, the ranks did not meet before they exchanged gradients, so the wait lies there.
    """
    if len(profiles) < 2:
        raise ValueError("A view across ranks needs the profiles of at least two.")
    splits = [profile.split() for profile in profiles]
    quickest = min(split["backward"] for split in splits)
    if waits_in_backward:
        for split in splits:
            split["waiting"] = split.get("waiting", 0.0) + split["backward"] - quickest
            split["backward"] = quickest
    # A rank that is early spends the difference in the next gather of sharded weights.
    waiting = [split.get("waiting", 0.0) + split.get("sharding", 0.0) for split in splits]
    busy = [profile.wall_time - waited for profile, waited in zip(profiles, waiting, strict=True)]
    order = sorted(range(len(profiles)), key=lambda rank: -busy[rank])
    slowest = order[0]
    fastest = order[-1]
    shown = sorted({*order[: _MOST_RANKS - 1], fastest})
    left_out = f" (the {len(shown) - 1} slowest, and the fastest)" if len(shown) < len(order) else ""
    lines = [f"Profile of {len(profiles)} ranks{left_out}", _rank_line("Rank", "busy", "waiting", *_SHOWN, "the rest")]
    for rank in shown:
        phases = [splits[rank][phase] for phase in _SHOWN]
        times = (busy[rank], waiting[rank], *phases, max(0.0, busy[rank] - sum(phases)))
        lines.append(_rank_line(str(rank), *map(duration, times)))
    lead = duration(busy[slowest] - busy[fastest])
    lines += ["", f"Slowest: rank {slowest}, busy for {lead} longer than rank {fastest}. Most of that is in:"]
    slow, fast = ({row.name: row.self_time for row in profiles[rank].rows()} for rank in (slowest, fastest))
    excess = {name: seconds - fast.get(name, 0.0) for name, seconds in slow.items() if name not in _ROWS_OF_WAITING}
    for name, text in fitted_apart(sorted(excess, key=lambda name: -excess[name])[:_MOST_CAUSES], 60).items():
        if excess[name] > 0:
            lines.append(f"  {text} {'+' + duration(excess[name]):>8}")
    return "\n".join(lines)


def _rank_line(rank: str, *cells: str) -> str:
    return f"{rank:<6}" + "".join(f"{cell:>10}" for cell in cells)
