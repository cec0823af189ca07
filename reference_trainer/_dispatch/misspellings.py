"""Warns of methods that look like hooks, and would silently never be called."""

from __future__ import annotations

import inspect
import warnings
from collections import OrderedDict
from typing import Any

from reference_trainer._dispatch.hosts import Host
from reference_trainer._dispatch.records import records_of
from spec import Registry, interfaces
from spec.spelling import closest

_DATA = (dict, OrderedDict, set, list, tuple, str, bool, int, type(None))


def warn_of_misspelt_hooks(host: Host, registry: Registry) -> None:
    hooks = records_of(registry).by_owner[host.owner]
    removed = {each.name for each in registry.removed if host.owner in each.owners}
    methods = _own_methods(host.instance)
    suspects = {name for name in methods.keys() - hooks.keys() - removed if not name.startswith("_")}
    if suspects:
        suspects -= {used for name, method in methods.items() for used in _names_in(method) if used != name}
    for name in sorted(suspects):
        is_event = name.startswith("on_")
        owners = [owner for owner, hook in registry.sites() if hook.name == name and not owner.is_component]
        spelt_out = name.replace("on_val_", "on_validation_")
        close = closest(spelt_out, hooks, cutoff=0.8 if is_event else 0.86)
        if is_event and owners:
            advice = f"Move it to a {' or a '.join(owners)}."
        elif close and not _may_be_helper(name, close[0], host.overrides(hooks[close[0]])):
            advice = f"Did you mean `{close[0]}`?"
        else:
            continue
        warnings.warn(
            f"`{host.name}.{name}` is not a hook of a {host.owner}, so the trainer never calls it. {advice}",
            stacklevel=1,
        )


def _may_be_helper(name: str, hook: str, is_overridden: bool) -> bool:
    """Such as `backward_G`, or `train_step` beside `training_step`."""
    return name.startswith(f"{hook}_") or (is_overridden and not name.startswith("on_"))


def _names_in(method: Any) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(method), "__code__", None)
    return () if code is None else code.co_names


def _own_methods(instance: object) -> dict[str, Any]:
    """Those that the user wrote or assigned. No property is evaluated."""
    libraries = ("reference_trainer", interfaces.__name__, "torch.", "builtins")
    spaces = [vars(kind) for kind in type(instance).__mro__ if not kind.__module__.startswith(libraries)]
    return {
        name: value
        for space in (*reversed(spaces), vars(instance))
        for name, value in space.items()
        if type(value) not in _DATA and inspect.isroutine(value) and not hasattr(value, "attrname")
    }
