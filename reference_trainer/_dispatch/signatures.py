"""Fits the signature that a user wrote to the one that the registry declares."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from inspect import Parameter
from types import FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

from reference_trainer._base.closures import closure_of
from reference_trainer._base.errors import MisconfigurationException
from spec import Hook, Site
from spec.signatures import signature_of


@dataclass
class Fit:
    """How a hook's arguments, by position in the declared signature, reach one implementation."""

    declared: int
    positional: list[int] = field(default_factory=list)
    by_keyword: dict[str, int] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    filled_in: dict[int, Any] = field(default_factory=dict)
    """Values for optional arguments that the implementation gives no default."""

    def adapt(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Return `method`, callable with the declared signature. It is wrapped only where the two differ."""
        kept = len(self.positional)
        if not (self.by_keyword or self.filled_in) and self.positional == list(range(kept)):
            return method if kept == self.declared else lambda *args: method(*args[:kept])

        def rearranged(*args: Any, **kwargs: Any) -> Any:
            given = self.filled_in | dict(enumerate(args))
            named = {name: given[index] for name, index in self.by_keyword.items() if index in given}
            leading = [given[index] for index in self.positional if index in given]
            return method(*leading, *args[self.declared :], **named, **kwargs)

        return rearranged


def fit_signature(method: Callable[..., Any], site: Site, class_name: str) -> Fit:
    """Match `method` to the hook's parameters, or raise an error that gives the signature to write."""
    function = _plain_function_of(method)
    if function is None:
        return _fit(method, site, class_name)
    known = _FITS.get(function)
    if known is None or known[0].owner is not site.owner or known[0].hook is not site.hook:
        known = _FITS[function] = (site, _fit(method, site, class_name))
    return known[1]


def _fit(method: Callable[..., Any], site: Site, class_name: str) -> Fit:
    declared = site.hook.parameters_for(site.owner)
    signature = _signature(method, follow_wrapped=False)
    if any(slot.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD) for slot in signature.parameters.values()):
        signature = _signature(method)  # A decorator that hands everything on takes what it wraps.
    by_name = [name for name in site.hook.by_name if not _is_refused_inside(method, site.hook.name, name)]
    written = list(signature.parameters.values())
    # What the implementation has left to take arguments with. The loop below uses them up.
    slots = [slot for slot in written if slot.kind in (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)]
    keywords = {slot.name: slot for slot in written if slot.kind is Parameter.KEYWORD_ONLY}
    kinds = {slot.kind for slot in written}

    def refuse(cause: str) -> MisconfigurationException:
        expected = ["self", *(f"{known.name}={known.default}" if known.optional else known.name for known in declared)]
        return MisconfigurationException(
            f"`{class_name}.{site.hook.name}` {cause}. Define it as `def {site.hook.name}({', '.join(expected)})`."
        )

    fit = Fit(len(declared))
    for index, parameter in enumerate(declared):
        later_names = [known.name for known in declared[index + 1 :]]
        target = None
        if _goes_by_name(parameter.name, site, slots, written, is_for_kwargs=parameter.name in by_name):
            # Once one argument has gone past the next slot, that slot keeps its default, and no more can go in order.
            keywords |= {slot.name: slot for slot in slots}
            slots.clear()
            kinds.discard(Parameter.VAR_POSITIONAL)
        if parameter.omittable and slots and slots[0].name in later_names:
            fit.left_out.append(parameter.name)
        elif slots:
            target = slots.pop(0)
            fit.positional.append(index)
        elif parameter.name in keywords:
            target = keywords.pop(parameter.name)
            fit.by_keyword[parameter.name] = index
        elif Parameter.VAR_POSITIONAL in kinds:
            fit.positional.append(index)
        elif Parameter.VAR_KEYWORD in kinds:
            fit.by_keyword[parameter.name] = index
        elif parameter.omittable:
            fit.left_out.append(parameter.name)
        else:
            raise refuse(f"has too few parameters to receive `{parameter.name}`")
        if parameter.optional and target is not None and target.default is Parameter.empty:
            fit.filled_in[index] = parameter.default

    takes_anything = site.hook.forwards_extras and not declared
    unfilled = [slot.name for slot in (*slots, *keywords.values()) if slot.default is Parameter.empty]
    if unfilled and not takes_anything:
        raise refuse(f"requires `{unfilled[0]}`, which the trainer does not pass")
    return fit


def _goes_by_name(
    name: str, site: Site, slots: list[Parameter], written: list[Parameter], *, is_for_kwargs: bool
) -> bool:
    """Whether an argument belongs to a keyword, although there is a position left that could take it.

    In `setup(self, root="data", stage=None)`, the next slot is `root`, which the author has added for other callers.
    """
    declared_names = {parameter.name for parameter in site.hook.parameters_for(site.owner)}
    if slots and (slots[0].name in declared_names or slots[0].default is Parameter.empty):
        return False
    if any(slot.kind is Parameter.POSITIONAL_ONLY for slot in slots):
        return False
    keyword_only = [candidate for candidate in written if candidate.kind is Parameter.KEYWORD_ONLY]
    if any(candidate.name == name for candidate in (*slots, *keyword_only)):
        return True
    return is_for_kwargs and any(candidate.kind is Parameter.VAR_KEYWORD for candidate in written)


def _is_refused_inside(method: Callable[..., Any], hook_name: str, keyword: str) -> bool:
    """Whether `method` is a decorator without `functools.wraps`, around a hook that does not take that keyword."""
    function = getattr(method, "__func__", method)
    for inner in closure_of(function).values() if inspect.isfunction(function) else ():
        if inspect.isfunction(inner) and inner.__name__ == hook_name:
            parameters = signature_of(inner).parameters
            return keyword not in parameters and all(
                slot.kind is not Parameter.VAR_KEYWORD for slot in parameters.values()
            )
    return False


def in_declared_order(hook: Hook, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Return the arguments of a call by name as the positional ones that every bound hook takes."""
    if not kwargs and len(args) == len(hook.parameters):
        return args
    signature = inspect.Signature(
        [
            Parameter(
                parameter.name,
                Parameter.POSITIONAL_OR_KEYWORD,
                default=parameter.default if parameter.optional else Parameter.empty,
            )
            for parameter in hook.parameters
        ]
    )
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise MisconfigurationException(f"`{hook.name}` is declared as `{hook.name}{signature}`: {error}.") from None
    bound.apply_defaults()
    return bound.args


def takes_dataloader_iter(step: Callable[..., Any]) -> bool:
    return callable(step) and next(iter(_signature(step).parameters), None) == "dataloader_iter"


def takes_arguments(method: Callable[..., Any]) -> bool:
    return bool(_signature(method).parameters)


def _plain_function_of(method: Callable[..., Any]) -> FunctionType | None:
    """Return the function of a bound method, unless it has attributes, as one that a decorator has made does."""
    if type(method) is MethodType and type(function := method.__func__) is FunctionType and not vars(function):
        return function
    return None


_FITS: WeakKeyDictionary[Callable[..., Any], tuple[Site, Fit]] = WeakKeyDictionary()
"""The latest fit of each plain method."""
_OF_METHODS: WeakKeyDictionary[Callable[..., Any], inspect.Signature] = WeakKeyDictionary()


def _signature(method: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    """Return its signature. Working one out is much of a short run's set-up, so those of plain methods are kept."""
    if (function := _plain_function_of(method)) is not None:
        if function not in _OF_METHODS:
            _OF_METHODS[function] = signature_of(method)
        return _OF_METHODS[function]
    try:
        return signature_of(method, follow_wrapped=follow_wrapped)
    except ValueError:  # Some built-ins publish no signature.
        return inspect.signature(lambda *args, **kwargs: None)
