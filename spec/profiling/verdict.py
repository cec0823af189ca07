"""What a profile comes to, and what to do about it, in plain words."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from spec.profiling.hot_spots import HotSpot, busiest_function, hot_spots
from spec.profiling.phases import is_program, is_sampled
from spec.profiling.record import ProfileRecord
from spec.profiling.rows import Row, by_name
from spec.profiling.text import duration

_OPERATORS = "To see which operators are slow, run `torch.profiler` over a few steps."
_TINY_CALL = 3e-4
"""A forward pass that is quicker than this consists mostly of Python's and torch's overhead."""
_MANY_CALLS = 200
_LEAST_GROWING_SHARE = 0.15


class _Phase(NamedTuple):
    what: str
    advice: str


_PHASES = {
    "fetch": _Phase("waiting for data", "Give the loader workers (`num_workers`), or do less for each sample."),
    "transfer": _Phase(
        "transferring batches", "Move that work into the dataset, or pin memory and copy without blocking."
    ),
    "forward": _Phase("the forward pass", _OPERATORS),
    "backward": _Phase("the backward pass", _OPERATORS),
    "optimizer": _Phase(
        "updating the weights", "Try larger batches or `fused=True`; if that row is your code, trim it."
    ),
    "logging": _Phase("logging", "Log less often, or to a faster place."),
    "checkpoints": _Phase("checkpoints", "Save less often, or to a local disk."),
    "callbacks": _Phase("callbacks", "Make that callback cheaper, or run it less often."),
    "trainer": _Phase(
        "the trainer's own code", "Use larger batches if steps are tiny, or longer epochs if they are short."
    ),
    "other": _Phase("your other code", "Make that code cheaper, or run it less often."),
    "metrics": _Phase("computing metrics", "Compute that metric less often, or on less data."),
    "waiting": _Phase("waiting for other ranks", "Read the profile of the slowest rank."),
    "sharding": _Phase(
        "gathering weights and exchanging gradients",
        "Give each step more samples, accumulate gradients, or keep weights whole for the backward pass.",
    ),
    "generation": _Phase(
        "generating", "Generate fewer tokens, or more sequences at once, and keep the cache on (`use_cache=True`)."
    ),
    "gc": _Phase("garbage collection", "Call `gc.freeze()` after set-up, or keep fewer Python objects alive."),
}


class Verdict(NamedTuple):
    finding: str
    """Where most of the time goes."""
    advice: str
    """The next step."""
    hot_spots: Sequence[HotSpot] = ()


def verdict(profile: ProfileRecord) -> Verdict:
    split = profile.split()
    phase = _longest(split)
    if not split[phase]:
        return Verdict("no time was measured.", "Profile a longer run.")
    row = _rows_of(profile, phase)[0]
    share = split[phase] / profile.wall_time
    if is_program(row.name):
        finding = f"{share:.0%} goes to your own code between fetches, passes and updates"
    else:
        finding = f"{share:.0%} goes to {_PHASES[phase].what}, {duration(row.self_time)} of it in {row.name}"
    if row.name in profile.lines and phase not in ("forward", "backward", "generation"):
        finding += f", mostly at {profile.lines[row.name]}"
    spots = hot_spots(profile, phase)
    advice = _on_growth(profile) or _on_warm_up(profile, row) or _advice(profile, phase, row, spots)
    return Verdict(f"{finding}.", advice, spots)


def _longest(seconds: Mapping[str, float]) -> str:
    """Return the phase that takes longest, of those that the user can do something about."""
    return max((phase for phase in seconds if phase != "watcher"), key=seconds.__getitem__)


def _rows_of(profile: ProfileRecord, phase: str) -> list[Row]:
    """Return a phase's rows, the largest self time first."""
    return by_name(row for row in profile.tree() if profile.phase_at(row.path) == phase)


def _on_growth(profile: ProfileRecord) -> str | None:
    if not profile.growth:
        return None
    least = _LEAST_GROWING_SHARE * profile.wall_time
    large = (row for row in profile.rows() if row.self_time >= least)
    row = next((row for row in large if row.name in profile.growth), None)
    if row is None:
        return None
    early, late = profile.growth[row.name]
    what = row.name
    if is_program(row.name):
        what = profile.lines.get(row.name, "your own code").removesuffix(" in <module>")
    return f"Steps get slower: {what} went from {duration(early)} to {duration(late)} a step. Find what grows there."


def _on_warm_up(profile: ProfileRecord, row: Row) -> str | None:
    """If the row is mostly its first call, say what a longer run would spend its time on."""
    if row.warm_up <= row.self_time / 2:
        return None
    later: defaultdict[str, float] = defaultdict(float)
    for other in profile.tree():
        if other.calls != 1 or len(other.path) == 1:  # What ran only once would not grow with the run either.
            later[profile.phase_at(other.path)] += other.self_time - other.warm_up
    phase = _longest(later)
    if later[phase] <= 0:
        return "Most of that is its first call. A longer run will show what else matters."
    largest = max(_rows_of(profile, phase), key=lambda other: other.self_time - other.warm_up)
    share = later[phase] / sum(later.values())
    return (
        f"Most of that is its first call. Without first calls, {share:.0%} goes to {_PHASES[phase].what}, "
        f"above all in {largest.name}."
    )


def _advice(profile: ProfileRecord, phase: str, row: Row, spots: Sequence[HotSpot]) -> str:
    own = [spot for spot in spots if spot.phase == phase]
    advice = None
    if phase == "fetch":
        advice = _on_fetching(row, profile.tree())
    elif phase == "forward":
        advice = _on_forward(row, own)
    elif phase == "backward":
        advice = _on_backward(spots)
    elif phase == "gc" and any("collect(" in spot.description for spot in own):
        advice = "Call `gc.collect()` less often, or `gc.freeze()` once after set-up."
    elif phase in ("other", "callbacks") and own:
        advice = f"Make {_listed(own)} cheaper, or run {'them' if len(own) > 1 else 'it'} less often."
    elif phase == "other" and (function := busiest_function(profile, row.name)):
        advice = f"No line stands out. Most samples are in {function}: make fewer calls there, on larger tensors."
    return advice or _PHASES[phase].advice


def _on_fetching(row: Row, tree: list[Row]) -> str | None:
    if is_sampled(row.name):
        return f"Make {row.name.split()[0]} cheaper, or have a `DataLoader` with workers make the batches ahead."
    work = [other for other in tree if other.name.startswith(("[Workers]", "[Dataset]"))]
    busiest = max(work, key=lambda other: other.total_time, default=None)
    has_workers = any(other.name.startswith("[Workers]") for other in work)
    if row.name.endswith("_iter") and has_workers:
        return "Keep the workers from one epoch to the next, with `persistent_workers=True`."
    if busiest is None or busiest.total_time < row.self_time / 2:
        return None
    more = "more workers" if busiest.name.startswith("[Workers]") else "workers"
    return f"Make {busiest.name} cheaper, or give the loader {more} (`num_workers`)."


def _on_forward(row: Row, spots: Sequence[HotSpot]) -> str | None:
    if row.calls >= _MANY_CALLS and row.p95 < _TINY_CALL:
        return f"Its {row.calls:,} calls take {duration(row.p50)} each, mostly overhead. Give each call a larger batch."
    if not spots:
        return None
    if spots[0].is_layer:
        return f"Its slowest part is {spots[0].name}. Make that cheaper, or try `torch.compile` or autocast."
    return f"Make {spots[0].name} cheaper, or move it out of the step."


def _on_backward(spots: Sequence[HotSpot]) -> str | None:
    """Advise on a slow backward pass.

    The backward pass runs no Python for torch's own layers, so only the forward pass can name them.
    """
    if own := [spot for spot in spots if spot.phase == "backward"]:
        return f"Start with {own[0].name}, which runs in the backward pass."
    if layers := [spot for spot in spots if spot.is_layer]:
        return f"It retraces the forward pass, whose slowest part is {layers[0].name}. Make that cheaper."
    return None


def _listed(spots: Sequence[HotSpot]) -> str:
    *first, last = dict.fromkeys(spot.name for spot in spots[:3])
    return f"{', '.join(first)} and {last}" if first else last
