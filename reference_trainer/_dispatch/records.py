"""What binding reads from a registry, worked out once for each registry and not once for each call."""

from typing import NamedTuple

from spec import Default, Hook, Owner, Registry
from spec.interfaces import HookCalls

OWN_HOOKS = HookCalls.__annotations__
"""The attributes of the hooks that the trainer itself calls."""
_KEPT = 8


class Records(NamedTuple):
    registry: Registry
    by_key: dict[str, Hook]
    names: frozenset[str]
    by_owner: dict[Owner, dict[str, Hook]]
    """Each owner's hooks, by name."""
    keys_by_id: dict[int, str]
    """Each `Hook.key` by the record's id, since the property works it out anew."""
    keys_by_name: dict[str, list[str]]
    attributes: dict[str, str]
    """The `Hook.attribute` of each key."""
    always_bound: frozenset[str]
    """The keys of the hooks that the program's own code calls, so that they cannot wait for their first use."""
    closing: list[Hook]
    required: list[Hook]
    deprecated: list[Hook]


_BY_ID: dict[int, Records] = {}  # Hashing a registry would take longer than what this saves.


def records_of(registry: Registry) -> Records:
    if (found := _BY_ID.get(id(registry))) is None:
        if len(_BY_ID) >= _KEPT:
            _BY_ID.clear()
        found = _BY_ID[id(registry)] = _read(registry)
    return found


def _read(registry: Registry) -> Records:
    by_key = {hook.key: hook for hook in registry.hooks}
    attributes = {key: hook.attribute for key, hook in by_key.items()}
    keys_by_name: dict[str, list[str]] = {}
    for key, hook in by_key.items():
        keys_by_name.setdefault(hook.name, []).append(key)
    return Records(
        registry=registry,
        by_key=by_key,
        names=frozenset(keys_by_name),
        by_owner={owner: {hook.name: hook for _, hook in registry.sites(owner)} for owner in Owner},
        keys_by_id={id(hook): key for key, hook in by_key.items()},
        keys_by_name=keys_by_name,
        attributes=attributes,
        always_bound=frozenset(
            key for key, hook in by_key.items() if hook.user_called or attributes[key] not in OWN_HOOKS
        ),
        closing=[hook for hook in registry.hooks if hook.closes is not None],
        required=[hook for hook in registry.hooks if hook.default is Default.REQUIRED],
        deprecated=[hook for hook in registry.hooks if hook.replaced_by],
    )
