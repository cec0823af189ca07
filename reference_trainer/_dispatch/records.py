"""What binding reads from a registry, worked out once for each registry and not once for each call."""

from typing import NamedTuple

from spec import Hook, Owner, Registry

_KEPT = 8


class Records(NamedTuple):
    registry: Registry
    by_key: dict[str, Hook]
    names: frozenset[str]
    by_owner: dict[Owner, dict[str, Hook]]
    """Each owner's hooks, by name."""


_BY_ID: dict[int, Records] = {}  # Hashing a registry would take longer than what this saves.


def records_of(registry: Registry) -> Records:
    if (found := _BY_ID.get(id(registry))) is None:
        if len(_BY_ID) >= _KEPT:
            _BY_ID.clear()
        by_owner = {owner: {hook.name: hook for _, hook in registry.sites(owner)} for owner in Owner}
        names = frozenset(hook.name for hook in registry.hooks)
        found = _BY_ID[id(registry)] = Records(registry, {hook.key: hook for hook in registry.hooks}, names, by_owner)
    return found
