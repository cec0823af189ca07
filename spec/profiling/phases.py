"""Sorts a profile's self times into the phases of a run."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Literal

from spec import REGISTRY, Phase, Registry, Stage
from spec.profiling.rows import EVALUATION_SPAN, Row, RowPath

Part = Literal["training", "evaluation"]
WAITING_ROW = "[Trainer].wait_for_ranks"
"""Its phase, "waiting", exists only in the profile of one rank among several."""
GATHER_ROW = "[Shards].gather_weights"
GATHERED_ROW = "[Shards].wait_for_weights"
EXCHANGE_ROW = "[Shards].exchange_gradients"
"""These three are the phase "sharding", which only the profile of a sharded run has."""
SAMPLED = " (sampled)"
"""How the name of a row ends that is estimated from samples."""
WATCHER_ROW = f"the watcher{SAMPLED}"
"""Its phase, "watcher", exists only in the profile of a watched plain loop."""

_PHASES = [phase.value for phase in Phase]
_STANDARD = {hook.name: hook.phase.value for hook in REGISTRY.hooks if hook.phase} | {"wait_for_transfer": "transfer"}
_WHOLE_OWNERS = {
    **dict.fromkeys(("Optimizer", "Scheduler"), "optimizer"),
    **dict.fromkeys(("Workers", "Dataset"), "fetch"),
    **{"Logger": "logging", "Metric": "metrics", "Program": "other", "Python": "gc", "Generation": "generation"},
    "Shards": "sharding",
}
"""Owners whose every method is of one phase."""
_PHASE_OF_OWNER = {"Callback": "callbacks", "Module": "other", "DataModule": "other", "Trainer": "trainer"}
_OWNERS = "|".join((*_WHOLE_OWNERS, *_PHASE_OF_OWNER, "Strategy", "Precision", "Torch", r"\w+Loop"))
_TRAINERS = re.compile(rf"\[(?:Lightning)?({_OWNERS})\].*\.(\w+)")
_EVALUATION_HOOKS = {hook.name for hook in REGISTRY.hooks if hook.stage not in (None, Stage.TRAIN)}
_EVALUATING = re.compile(r"\[Trainer\]\.(validate|test|predict|evaluate)|\[_?(Evaluation|Prediction)\w*Loop\].*")


def is_program(name: str) -> bool:
    """Return whether this is the span around a plain loop, which stands where a trainer's entry point would."""
    return name.startswith("[Program]")


def is_sampled(name: str) -> bool:
    """Return whether this row's time is an estimate from samples. It has no calls."""
    return name.endswith(SAMPLED)


def is_trainers(name: str) -> bool:
    """Return whether the trainer opens spans of this name, as opposed to its user."""
    return _owner_and_method(name) is not None


@lru_cache(maxsize=4096)
def _owner_and_method(name: str) -> tuple[str, str] | None:
    parts = _TRAINERS.fullmatch(name)
    return None if parts is None else (parts[1], parts[2])


def added_phases(registry: Registry) -> dict[str, str]:
    """Return the phase of each hook, by name, that the standard registry does not put there."""
    if registry is REGISTRY:
        return {}
    return {
        hook.name: hook.phase.value for hook in registry.hooks if hook.phase and hook.phase != _STANDARD.get(hook.name)
    }


def phases_by_path(tree: Sequence[Row], added: Mapping[str, str]) -> dict[RowPath, str]:
    """Return each row's phase. A transfer hook that generates, as GRPO's does, makes a batch and does not move one."""
    generation = [row.path for row in tree if row.path[-1].startswith("[Generation]")]
    generating = {path[:end] for path in generation for end in range(len(path))}
    phases: dict[RowPath, str] = {}
    for row in tree:
        path = row.path
        around = phases.get(path[:-1], "other")
        phase = own_phase(path[-1], added) or around
        if phase == "forward" and around == "generation":
            phase = "generation"
        elif phase == "transfer" and path in generating:
            phase = "other"
        phases[path] = phase
    return phases


def splits(tree: Sequence[Row], phases: Mapping[RowPath, str]) -> dict[Part | None, dict[str, float]]:
    """Return the seconds in each phase: in each part of the run and, under `None`, in all of it."""
    whole = dict.fromkeys([*_PHASES, *phases.values()], 0.0)
    training = whole.copy()
    evaluation = whole.copy()
    evaluating = set()
    for row in tree:
        path = row.path
        if path[:-1] in evaluating or _is_evaluation(path[-1]):
            evaluating.add(path)
        if seconds := row.self_time:
            evaluated = seconds if path in evaluating else min(row.evaluation_time, seconds)
            phase = phases[path]
            whole[phase] += seconds
            training[phase] += seconds - evaluated
            evaluation[phase] += evaluated
    return {None: whole, "training": training, "evaluation": evaluation}


def is_in_evaluation(path: RowPath) -> bool:
    """Return whether a span of the recorder's tree lies within validation, testing or prediction."""
    return EVALUATION_SPAN in path or any(map(_is_evaluation, path))


@lru_cache(maxsize=4096)
def _is_evaluation(name: str) -> bool:
    return bool(_EVALUATING.fullmatch(name)) or (is_trainers(name) and name.rpartition(".")[2] in _EVALUATION_HOOKS)


def own_phase(name: str, added: Mapping[str, str]) -> str | None:
    """Return a span's phase, or `None` for one that belongs to the phase around it."""
    if name == WATCHER_ROW:
        return "watcher"
    parts = _owner_and_method(name)
    if parts is None:
        return added.get(f"span {name}")
    if name == WAITING_ROW:
        return "waiting"
    owner, method = parts
    if owner.endswith("Loop"):
        return "fetch"
    return _WHOLE_OWNERS.get(owner) or added.get(method) or _STANDARD.get(method) or _PHASE_OF_OWNER.get(owner)
