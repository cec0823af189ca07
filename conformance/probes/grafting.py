"""Turns hook bodies into methods of a trainer's own classes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from conformance.probes.bodies import Bodies, Invocation
from conformance.scenario import Scenario
from conformance.trace import Kind
from spec import REGISTRY, Owner, Site
from spec.signatures import signature_of

_Parameter = inspect.Parameter
_kept_signature = functools.lru_cache(maxsize=512)(signature_of)  # Each scenario grafts the same hooks.


def graft(bodies: Bodies, owner: Owner, base: type, host: int) -> type:
    """Return a subclass of `base` with a body for each hook that `base` has and the scenario defines."""
    methods = {
        site.hook.name: _method(bodies, site, getattr(base, site.hook.name), host)
        for site in REGISTRY.sites(owner)
        if hasattr(base, site.hook.name) and bodies.scenario.defines(site)
    }
    if owner is Owner.MODULE and (stray := bodies.scenario.stray_method):
        methods[stray] = lambda self: bodies.ledger.add(Kind.NOTICE, stray)
    custom = bodies.scenario.custom_hook
    if custom and owner in custom.owners and bodies.scenario.defines(Site(owner, custom)):
        site = Site(owner, custom)
        methods[custom.name] = _method(bodies, site, getattr(base, custom.name, None) or _declared(site), host)
    return type(f"Probe{owner.label}{host or ''}", (base,), methods)


def _declared(site: Site) -> Callable[..., Any]:
    """Return a stand-in for the base class's method, for a hook that only the registry knows."""

    def nothing(*args: Any, **kwargs: Any) -> None:
        return None

    names = ["self", *(parameter.name for parameter in site.hook.parameters_for(site.owner))]
    parameters = [_Parameter(name, _Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    nothing.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return nothing


def _method(bodies: Bodies, site: Site, inherited: Callable[..., Any], host: int) -> Callable[..., Any]:
    """Return a method that runs the hook's body, with `inherited` as its default."""
    is_step = site.owner is Owner.MODULE and site.hook.is_step
    # Any other hook keeps the trainer's own signature, which in some releases has more parameters than the spec's.
    signature = _step_signature(_style(bodies.scenario, site), site) if is_step else _signature(inherited)

    def method(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()

        def default() -> Any:
            return inherited(*args, **kwargs)

        return bodies.run(Invocation(site, host, dict(bound.arguments), default))

    method.__name__ = site.hook.name
    method.__signature__ = signature  # type: ignore[attr-defined]
    is_decorated = bodies.scenario.steps == "decorated" or bodies.scenario.decorates_steps
    return _decorated(method) if is_step and is_decorated else method


def _signature(inherited: Callable[..., Any]) -> inspect.Signature:
    return _kept_signature(inherited) if inspect.isfunction(inherited) else signature_of(inherited)


def _style(scenario: Scenario, site: Site) -> str:
    """Return the form of a step's signature.

    Only the step of the entry point's own stage takes `dataloader_iter`.
    """
    is_own = (site.hook.stage == "train") == bool(scenario.calls[0].train)
    return "full" if scenario.steps == "dataloader_iter" and not is_own else scenario.steps


def _step_signature(style: str, site: Site) -> inspect.Signature:
    """Return the signature that a user's step of that style has."""
    parameters = [_Parameter("self", _Parameter.POSITIONAL_OR_KEYWORD)]
    for parameter in site.hook.parameters:
        if style == "dataloader_iter":
            return inspect.Signature([*parameters, _Parameter("dataloader_iter", _Parameter.POSITIONAL_OR_KEYWORD)])
        if not (parameter.omittable and style == "shortened"):
            default = parameter.default if parameter.optional else _Parameter.empty
            parameters.append(_Parameter(parameter.name, _Parameter.POSITIONAL_OR_KEYWORD, default=default))
    return inspect.Signature(parameters + [_Parameter("unused", _Parameter.VAR_KEYWORD)] * (style == "open"))


def _decorated(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `method` as an ordinary decorator does: taking anything, with its signature behind `__wrapped__`."""

    @functools.wraps(method, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs)

    return wrapper
