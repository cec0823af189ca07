"""Turns hook bodies into plain functions, for trainers whose classes do not use the spec's names."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from conformance.contract import AdapterError
from conformance.probes import batches
from conformance.probes.bodies import Bodies, Invocation, idle_default
from spec import Registry, Site
from spec.spelling import closest

_MOVING_HOOK = "transfer_batch_to_device"


def find_site(registry: Registry, name: str) -> Site:
    """Return the site of that name, or raise with the nearest one."""
    sites = {str(site): site for site in registry.sites()}
    if name not in sites:
        close = [known for known in sites if known.endswith(f".{name}")] or closest(name, sites)
        hint = f"Did you mean {close[0]!r}?" if close else "Write it as `<owner>.<hook>`."
        raise AdapterError(f"{name!r} is not in the registry. {hint} A hook of your own needs `--spec FILE`.")
    return sites[name]


def as_function(bodies: Bodies, site: Site, host: int, default: Callable[..., Any] | None) -> Callable[..., Any]:
    """Return a function that takes the hook's parameters, and runs its body or else just the default."""
    names = [parameter.name for parameter in site.hook.parameters]
    fallback = _move if site.hook.name == _MOVING_HOOK else idle_default(site.hook)

    def function(*args: Any, **kwargs: Any) -> Any:
        if len(args) > len(names) or not kwargs.keys() <= set(names[len(args) :]):
            given = ", ".join([*(type(argument).__name__ for argument in args), *(f"{name}=..." for name in kwargs)])
            raise AdapterError(
                f"{site} takes any of ({', '.join(names)}), but got ({given}). "
                "Wrap it in a function that picks those out of what the trainer passes."
            )
        arguments = dict(zip(names, args, strict=False)) | kwargs
        if "outputs" in names and len(args) == 2 and isinstance(args[1], int):
            raise AdapterError(f"{site} takes ({', '.join(names)}), but got an index second. Pass them by name.")

        def run_default() -> Any:
            if default is not None:
                return default(*args, **kwargs)
            return fallback(*(arguments.get(name) for name in names))

        if bodies.scenario.defines(site):
            return bodies.run(Invocation(site, host, arguments, run_default))
        # The kit's own watcher sees only the thread that it was started on.
        with batches.MoveWatcher(bodies.ledger) if bodies.callers.on_another_thread() else nullcontext():
            return run_default()

    function.__name__ = function.__qualname__ = str(site)
    return function


def _move(batch: Any, *others: Any) -> Any:
    """Move the batch, as a trainer's own transfer would."""
    return batches.changed(batch, lambda tag: tag.to("cpu"))
