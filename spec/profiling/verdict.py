"""What a profile comes to, and what to do about it, in plain words."""

from spec.profiling.phases import is_program, phases_by_path
from spec.profiling.record import ProfileRecord
from spec.profiling.rows import Row, by_name
from spec.profiling.text import duration

_OPERATORS = "To see which operators are slow, run `torch.profiler` over a few steps."
_PHASES = {
    "fetch": ("waiting for data", "Give the loader workers (`num_workers`), or do less for each sample."),
    "transfer": ("transferring batches", "Move that work into the dataset, or pin memory and copy without blocking."),
    "forward": ("the forward pass", _OPERATORS),
    "backward": ("the backward pass", _OPERATORS),
    "optimizer": ("updating the weights", "Try larger batches or `fused=True`; if that row is your code, trim it."),
    "logging": ("logging", "Log less often, or to a faster place."),
    "checkpoints": ("checkpoints", "Save less often, or to a local disk."),
    "callbacks": ("callbacks", "Make that callback cheaper, or run it less often."),
    "trainer": ("the trainer's own code", "Use larger batches if steps are tiny, or longer epochs if they are short."),
    "other": ("your other code", "Make that code cheaper, or run it less often."),
    "metrics": ("computing metrics", "Compute that metric less often, or on less data."),
    "waiting": ("waiting for other ranks", "Read the profile of the slowest rank."),
}


def verdict(profile: ProfileRecord) -> tuple[str, str]:
    """Where most of the time goes, and the next step."""
    tree, split = profile.tree(), profile.split()
    phase = max(split, key=split.__getitem__)
    phases = phases_by_path(tree, profile.phases)
    row = by_name(each for each in tree if phases[each.path] == phase)[0] if split[phase] else None
    if row is None:
        return "no time was measured.", "Profile a longer run."
    what, advice = _PHASES[phase]
    share = split[phase] / profile.wall_time
    if is_program(row.name):
        finding = f"{share:.0%} goes to your own code between fetches, passes and updates"
    else:
        finding = f"{share:.0%} goes to {what}, {duration(row.self_time)} of it in {row.name}"
    line = f", mostly at {profile.lines[row.name]}" if row.name in profile.lines else ""
    if row.warm_up > row.self_time / 2:
        advice = "Most of that is its first call. If that is warm-up, a longer run will show what else matters."
    elif phase == "fetch":
        advice = _on_fetching(row, tree) or advice
    return f"{finding}{line}.", advice


def _on_fetching(row: Row, tree: list[Row]) -> str | None:
    work = [each for each in tree if each.name.startswith(("[Workers]", "[Dataset]"))]
    busiest = max(work, key=lambda each: each.total_time, default=None)
    has_workers = any(each.name.startswith("[Workers]") for each in work)
    if row.name.endswith("_iter") and has_workers:
        return "Keep the workers from one epoch to the next, with `persistent_workers=True`."
    if busiest is None or busiest.total_time < row.self_time / 2:
        return None
    more = "more workers" if busiest.name.startswith("[Workers]") else "workers"
    return f"Make {busiest.name} cheaper, or give the loader {more} (`num_workers`)."
