"""Warns of methods that look like hooks, and would silently never be called."""

from __future__ import annotations

import inspect
import warnings
from collections import OrderedDict
from typing import Any

from reference_trainer._dispatch.hosts import Host
from reference_trainer._dispatch.records import records_of
from spec import Registry, interfaces
from spec.spelling import meant_hook

_DATA = (dict, OrderedDict, set, list, tuple, str, bool, int, type(None))


def warn_of_misspelt_hooks(host: Host, registry: Registry) -> None:
    hooks = records_of(registry).by_owner[host.owner]
    removed = {each.name for each in registry.removed if host.owner in each.owners}
    methods = _own_methods(host.instance)
    for name in sorted(methods.keys() - hooks.keys() - removed):
        if name.startswith("_"):
            continue
        owners = [owner for owner, hook in registry.sites() if hook.name == name and not owner.is_component]
        is_misplaced = name.startswith("on_") and bool(owners)
        meant = meant_hook(name, [name] if is_misplaced else hooks, methods)
        if meant is None:
            continue
        advice = f"Move it to a {' or a '.join(owners)}." if is_misplaced else f"Did you mean `{meant}`?"
        warnings.warn(
            f"`{host.name}.{name}` is not a hook of a {host.owner}, so the trainer never calls it. {advice}",
            stacklevel=1,
        )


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
