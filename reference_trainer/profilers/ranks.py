"""The profiles of a job's ranks, side by side."""

from collections.abc import Sequence

from reference_trainer.profilers.phases import WAITING_ROW
from reference_trainer.profilers.profile import Profile
from reference_trainer.profilers.text import duration, fitted

_MOST_RANKS = 12
_MOST_ROWS = 3
_SHOWN = ("fetch", "transfer", "forward", "backward", "optimizer")


def across_ranks(profiles: Sequence[Profile]) -> str:
    if len(profiles) < 2:
        raise ValueError("A view across ranks needs the profiles of at least two.")
    splits = [profile.split() for profile in profiles]
    waiting = [split.get("waiting", 0.0) for split in splits]
    busy = [profile.wall_time - waited for profile, waited in zip(profiles, waiting, strict=True)]
    order = sorted(range(len(profiles)), key=lambda rank: -busy[rank])
    slowest, fastest = order[0], order[-1]
    shown = sorted({*order[: _MOST_RANKS - 1], fastest})
    left_out = f" (the {len(shown) - 1} slowest, and the fastest)" if len(shown) < len(order) else ""
    lines = [f"Profile of {len(profiles)} ranks{left_out}", _line("Rank", "busy", "waiting", *_SHOWN, "the rest")]
    for rank in shown:
        phases = [splits[rank][phase] for phase in _SHOWN]
        times = (busy[rank], waiting[rank], *phases, max(0.0, busy[rank] - sum(phases)))
        lines.append(_line(str(rank), *map(duration, times)))
    lead = duration(busy[slowest] - busy[fastest])
    lines += ["", f"Slowest: rank {slowest}, busy for {lead} longer than rank {fastest}. Most of that is in:"]
    slow, fast = ({row.name: row.self_time for row in profiles[rank].rows()} for rank in (slowest, fastest))
    excess = {name: seconds - fast.get(name, 0.0) for name, seconds in slow.items() if name != WAITING_ROW}
    for name in sorted(excess, key=lambda name: -excess[name])[:_MOST_ROWS]:
        if excess[name] > 0:
            lines.append(f"  {fitted(name, 60)} {'+' + duration(excess[name]):>8}")
    return "\n".join(lines)


def _line(rank: str, *cells: str) -> str:
    return f"{rank:<6}" + "".join(f"{cell:>10}" for cell in cells)
