"""The objects that implement hooks."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from operator import attrgetter
from types import FunctionType
from typing import Any, NamedTuple

from reference_trainer._base.closures import closure_of
from spec import Hook, Owner

Methods = tuple[Any, ...]

_MOST_WRAPPERS = 32
_OWN_DEFAULTS: dict[type, dict[str, Any]] = {}


def remember_defaults(base: type) -> None:
    """Note the class's methods as its defaults. One that is patched in later is an override, and is never skipped."""
    _OWN_DEFAULTS[base] = {name: getattr(base, name) for name in dir(base)}


class Host(NamedTuple):
    """One object that hooks are called on, such as the module or a callback."""

    owner: Owner
    instance: Any
    name: str
    base: type
    """The class that has the defaults."""

    def row(self, hook: Hook) -> str:
        """Return the name of the hook's row in a profile."""
        return f"[{self.owner.label}]{self.name}.{hook.name}"

    def default(self, hook: Hook) -> Any:
        return _OWN_DEFAULTS.get(self.base, {}).get(hook.name) or getattr(self.base, hook.name, None)

    def replaces(self, hook: Hook) -> bool:
        """Whether the object, by its class or by assignment, has anything but the bare default for this hook."""
        method = getattr(self.instance, hook.name, None)
        return method is not None and getattr(method, "__func__", method) is not self.default(hook)

    def overrides(self, hook: Hook) -> bool:
        """Whether the object implements the hook. A default that a tracer has wrapped is still a default."""
        method = getattr(self.instance, hook.name, None)
        default = self.default(hook)
        for _ in range(_MOST_WRAPPERS):
            method = getattr(method, "__func__", method)
            if method is None or method is default:
                return False
            if (method := _wrapped_by(method)) is None:
                break
        return True


def _wrapped_by(wrapper: Any) -> Any:
    """Return the callable to which `wrapper` hands its calls, or `None` if it is no wrapper."""
    if isinstance(wrapper, partial):
        wrapped = getattr(wrapper, "__wrapped__", None)
        is_given = any(value is wrapped for value in (*wrapper.args, *wrapper.keywords.values()))
        return wrapped if wrapped is not None and is_given else wrapper.func
    if type(wrapper).__module__ == "unittest.mock":
        return getattr(wrapper, "_mock_wraps", None)
    wrapped = getattr(wrapper, "__wrapped__", None)
    if wrapped is None or type(wrapper) is not FunctionType:
        return wrapped
    # `functools.wraps` also serves to lend a real override the default's docstring. That one does not hold the default.
    held = [*(wrapper.__defaults__ or ()), *(wrapper.__kwdefaults__ or {}).values(), *closure_of(wrapper).values()]
    function = getattr(wrapped, "__func__", wrapped)
    if any(getattr(value, "__func__", value) is function for value in held if callable(value)):
        return wrapped
    return None


def own_definitions(instance: object, base: type, names: frozenset[str]) -> dict[str, Any]:
    """Return what the object and its subclasses of `base` define under those names: all that can be an override."""
    classes = type(instance).__mro__
    if base not in classes:  # A mock or a proxy only claims to be one, and makes its methods when asked.
        return dict.fromkeys(names)
    found = _patched_into(base, names)
    for space in (*map(vars, reversed(classes[: classes.index(base)])), vars(instance)):
        for name in names.intersection(space):
            found[name] = space[name]
    return found


def _patched_into(base: type, names: frozenset[str]) -> dict[str, Any]:
    """Return the hooks of a base class that are no longer its defaults. It is asked in each epoch."""
    hooks, read_all, defaults = _default_hooks(base, names)
    if read_all(base) == defaults:
        return {}
    now = zip(hooks, read_all(base), defaults, strict=True)
    return {name: method for name, method, default in now if method is not default}


@lru_cache(maxsize=32)
def _default_hooks(base: type, names: frozenset[str]) -> tuple[list[str], Callable[[type], Methods], Methods]:
    """Return the names of the class's remembered hooks, a function that reads them all, and what it read at first."""
    remembered = _OWN_DEFAULTS.get(base, {})
    hooks = sorted(names.intersection(remembered))
    if not hooks:
        return [], lambda base: (), ()
    return hooks, attrgetter(*hooks), tuple(remembered[name] for name in hooks)


def name_hosts(instances: Iterable[tuple[Owner, Any]], bases: Mapping[Owner, type]) -> list[Host]:
    """Return a `Host` for each object, named after its class, with a number from the second of a class on."""
    hosts = []
    seen = Counter[tuple[Owner, str]]()
    for owner, instance in instances:
        class_name = type(instance).__name__
        seen[owner, class_name] += 1
        name = class_name
        if seen[owner, class_name] > 1:
            name += f"#{seen[owner, class_name]}"
        hosts.append(Host(owner, instance, name, bases[owner]))
    return hosts
