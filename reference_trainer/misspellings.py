"""Warns of methods that look like hooks, and would silently never be called."""

from __future__ import annotations

import difflib
import inspect
import warnings
from typing import TYPE_CHECKING

from spec import Registry

if TYPE_CHECKING:
    from reference_trainer.dispatch import Host


def warn_of_misspelt_hooks(host: Host, registry: Registry) -> None:
    hooks = {hook.name: hook for _, hook in registry.sites(host.owner)}
    removed = {each.name for each in registry.removed if host.owner in each.owners}
    for name in sorted(_own_methods(host.instance) - hooks.keys() - removed):
        is_event = name.startswith("on_")
        owners = [owner for owner, hook in registry.sites() if hook.name == name and not owner.is_component]
        spelt_out = name.replace("on_val_", "on_validation_")
        close = difflib.get_close_matches(spelt_out, hooks, n=1, cutoff=0.8 if is_event else 0.86)
        if is_event and owners:
            advice = f"Move it to a {' or a '.join(owners)}."
        elif close and not (host.overrides(hooks[close[0]]) and _may_be_helper(name, close[0])):
            advice = f"Did you mean `{close[0]}`?"
        else:
            continue
        warnings.warn(
            f"`{host.name}.{name}` is not a hook of a {host.owner}, so the trainer never calls it. {advice}",
            stacklevel=1,
        )


def _may_be_helper(name: str, hook: str) -> bool:
    """Such as `train_step` beside `training_step`, or `on_train_end_report` beside `on_train_end`."""
    return not name.startswith("on_") or name.startswith(f"{hook}_")


def _own_methods(instance: object) -> set[str]:
    """The public ones that the user wrote or assigned. No property is evaluated."""
    libraries = ("reference_trainer", "spec.interfaces", "torch.", "builtins")
    spaces = [vars(kind) for kind in type(instance).__mro__ if not kind.__module__.startswith(libraries)]
    return {
        name
        for space in (*spaces, vars(instance))
        for name, value in space.items()
        if inspect.isroutine(value) and not name.startswith("_") and not hasattr(value, "attrname")
    }
