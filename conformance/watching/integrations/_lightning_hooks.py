"""Chooses which methods of a Lightning object to follow, and tells those that only look like hooks."""

from collections.abc import Collection
from typing import Any, NamedTuple

from conformance.watching.integrations._hooks import own_methods
from conformance.watching.runtime.places import defined_at
from conformance.watching.runtime.static import bases_of, defining_class, is_a, is_one_of
from spec import REGISTRY, Occasion, Owner, Phase, Registry, Stage
from spec.spelling import meant_hook

RECORDS = {hook.name: hook for hook in reversed(REGISTRY.hooks)}
STEPS = {stage.step_name for stage in Stage}
TRANSFERS = [hook.name for hook in REGISTRY.hooks if hook.phase is Phase.TRANSFER and Owner.MODULE in hook.owners]
_REMOVED = {hook.name: hook for hook in REGISTRY.removed}


class Lookalike(NamedTuple):
    """A method that the trainer never calls."""

    meant: str
    """The hook whose occasion counts for it."""
    obstacle: str


class Chosen(NamedTuple):
    hooks: set[str]
    lookalikes: dict[str, Lookalike]
    base: type
    """The library's base class of the object."""


def choose(library: Any, owner: Owner, host: Any, registry: Registry) -> Chosen:
    """Return the hooks that an object defines, and its methods that look like hooks."""
    bases = (library.LightningModule, library.LightningDataModule, library.Callback)
    base = next((kind for kind in bases if is_a(host, kind)), type(host))
    methods = own_methods(host, lambda kind: is_one_of(kind, *bases_of(base)) and not owner.is_component)
    declared = {hook.name for _, hook in REGISTRY.sites(owner)}
    custom = {hook.name for _, hook in registry.sites(owner)} - declared
    chosen = Chosen(set(), {}, base)
    for name, method in methods.items():
        is_hook = name in declared or name in custom or name in _REMOVED or name.startswith("on_")
        is_users = bool(defined_at(method))
        if is_hook and (is_users or not owner.is_component) and not name.endswith("_context"):
            chosen.hooks.add(name)
        is_unknown = is_users and not owner.is_component and name not in custom and not defining_class(base, name)
        if is_unknown and (lookalike := _lookalike(owner, name, declared, methods)):
            chosen.lookalikes[name] = lookalike
    return chosen


def _lookalike(owner: Owner, name: str, declared: Collection[str], methods: dict[str, Any]) -> Lookalike | None:
    if name in declared:
        return Lookalike(name, "this release has no such hook")
    if name in _REMOVED and owner in _REMOVED[name].owners:
        stages = (stage for stage in Stage if name.startswith((stage.step_name[:-4], f"on_{stage.short_name}")))
        obstacle = f"this release has removed it: use {_REMOVED[name].replacement}"
        return Lookalike(next(stages, Stage.TRAIN).step_name, obstacle)
    if name in RECORDS and name.startswith("on_"):
        meant = meant_hook(name, [name], methods)
        obstacle = f"it is no hook of a {owner}"
    else:
        meant = meant_hook(name, declared, methods)
        obstacle = f"it is no hook of a {owner}: did you mean {meant}?"
    if meant == Stage.VALIDATION.step_name:  # Without that step, the trainer runs no validation at all.
        meant = Stage.TRAIN.step_name
    return None if meant is None else Lookalike(meant, obstacle)


def is_in_lifecycle(name: str) -> bool:
    """Return whether a hook is a step, or tells of the start or the end of something."""
    return name in RECORDS and RECORDS[name].occasion is Occasion.STAGE


def occasion_of(name: str) -> str | None:
    """Return what a hook is due on. For the hooks of a stage, that is the stage's short name."""
    record = RECORDS.get(name)
    if record is None or record.occasion is None:
        return None
    if record.occasion is Occasion.STAGE and record.stage is not None:
        return record.stage.short_name
    return record.occasion.value
