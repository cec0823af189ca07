"""Sorts a profile's self times into the phases of a run."""

import re
from collections.abc import Iterable, Mapping

from spec import REGISTRY, Phase, Registry
from spec.profiling.rows import Row

WAITING_ROW = "[Trainer].wait_for_ranks"
"""Its phase, "waiting", exists only in the profile of one rank among several."""

_STANDARD = {hook.name: hook.phase.value for hook in REGISTRY.hooks if hook.phase} | {"wait_for_transfer": "transfer"}
_PHASE_OF_OWNER = {"Callback": "callbacks", "Module": "other", "DataModule": "other", "Trainer": "trainer"}
_TRAINERS = re.compile(r"\[(Trainer|Module|DataModule|Callback|Strategy|Precision|Logger|\w+Loop)\].*\.(\w+)")


def is_trainers(name: str) -> bool:
    """Whether the trainer opens spans of this name, as opposed to its user."""
    return _TRAINERS.fullmatch(name) is not None


def added_phases(registry: Registry) -> dict[str, str]:
    """The phase of each hook, by name, that the standard registry does not put there."""
    return {
        hook.name: hook.phase.value for hook in registry.hooks if hook.phase and hook.phase != _STANDARD.get(hook.name)
    }


def split(tree: Iterable[Row], added: Mapping[str, str]) -> dict[str, float]:
    seconds = {phase.value: 0.0 for phase in Phase}
    phases: dict[tuple[str, ...], str] = {}
    for row in tree:
        phase = phases[row.path] = _own_phase(row.name, added) or phases.get(row.path[:-1], "other")
        seconds[phase] = seconds.get(phase, 0.0) + row.self_time
    return seconds


def _own_phase(name: str, added: Mapping[str, str]) -> str | None:
    """`None` for a span that belongs to the phase around it."""
    parts = _TRAINERS.fullmatch(name)
    if parts is None:
        return None
    if name == WAITING_ROW:
        return "waiting"
    owner, method = parts.groups()
    if owner == "Logger":
        return "logging"
    if owner.endswith("Loop"):
        return "fetch"
    return added.get(method) or _STANDARD.get(method) or _PHASE_OF_OWNER.get(owner)
