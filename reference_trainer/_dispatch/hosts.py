"""The objects that implement hooks."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from spec import Hook, Owner


class Host(NamedTuple):
    owner: Owner
    instance: Any
    name: str
    base: type
    """The class that has the defaults."""

    def row(self, hook: Hook) -> str:
        return f"[{self.owner.label}]{self.name}.{hook.name}"

    def default(self, hook: Hook) -> Any:
        return getattr(self.base, hook.name, None)

    def overrides(self, hook: Hook) -> bool:
        """Whether the object, by its class or by assignment, has anything but the default for this hook."""
        method = getattr(self.instance, hook.name, None)
        return method is not None and getattr(method, "__func__", method) is not getattr(self.base, hook.name, None)


def own_definitions(instance: object, base: type, names: frozenset[str]) -> dict[str, Any]:
    """What the object, and its classes above `base`, have under those names. Only these can be overrides."""
    classes = type(instance).__mro__
    found: dict[str, Any] = {}
    for space in (*map(vars, reversed(classes[: classes.index(base)])), vars(instance)):
        found |= {name: space[name] for name in names.intersection(space)}
    return found


def name_hosts(instances: Iterable[tuple[Owner, Any]], bases: Mapping[Owner, type]) -> list[Host]:
    """Each is named after its class, with a number from the second of a class on."""
    hosts, seen = [], Counter[tuple[Owner, str]]()
    for owner, instance in instances:
        name = type(instance).__name__
        seen[owner, name] += 1
        hosts.append(
            Host(owner, instance, name if seen[owner, name] == 1 else f"{name}#{seen[owner, name]}", bases[owner])
        )
    return hosts
