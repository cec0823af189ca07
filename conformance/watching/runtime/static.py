"""Looks at the program's objects without running any of its code.

`getattr`, `hasattr`, `isinstance`, `len`, `hash` and `bool` can all end up in a method of the user's, and that may
draw random numbers or use up a stream. These functions go by types and `__dict__`s instead. A class is such an object
too: its metaclass sees `kind.__name__` and `kind in (list, tuple)`.
"""

from collections.abc import Callable, Mapping
from functools import partial, partialmethod
from types import BuiltinFunctionType, CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType
from typing import Any

_MOST_WRAPPERS = 16

_name_of: Callable[[type], str] = vars(type)["__name__"].__get__
bases_of: Callable[[type], tuple[type, ...]] = vars(type)["__mro__"].__get__
"""Returns a class and all its bases, in the order in which attributes are looked up."""
body_of: Callable[[type], Mapping[str, Any]] = vars(type)["__dict__"].__get__


def class_name(value: object) -> str:
    """Return the name of an object's class."""
    return _name_of(type(value))


def module_of(kind: type) -> str:
    """Return the name of the module that defines a class."""
    name = vars(type)["__module__"].__get__(kind)
    return name if type(name) is str else ""


def is_one_of(kind: type, *kinds: type) -> bool:
    """Return whether a class is one of these very classes."""
    return kind in kinds if type(kind) is type else id(kind) in map(id, kinds)


def is_a(value: object, base: type) -> bool:
    """Return whether the value's own class derives from `base`."""
    return type.__subclasscheck__(base, type(value))


def attributes_of(value: object) -> dict[str, Any]:
    """Return the object's `__dict__` as a plain dict, or an empty one. A config may be its own `__dict__`."""
    found = dict_of(value)
    return found if type(found) is dict else dict(dict.items(found))


def dict_of(value: object) -> dict[str, Any]:
    """Return the object's very `__dict__`, or an empty one. It may be of a subclass, so use `dict`'s methods on it."""
    for base in bases_of(type(value)):
        descriptor = body_of(base).get("__dict__")
        if type(descriptor) is GetSetDescriptorType or type(descriptor) is MemberDescriptorType:  # Not a property.
            found = descriptor.__get__(value)
            return found if type(found) is dict or is_a(found, dict) else {}
    return {}


def defining_class(kind: type, name: str) -> type | None:
    """Return the class, out of `kind` and its bases, in whose body an attribute stands."""
    for base in bases_of(kind):
        if name in body_of(base):
            return base
    return None


def class_attribute(kind: type, name: str) -> Any:
    """Return an attribute as it stands in the body of the class or of a base, or `None`."""
    for base in bases_of(kind):
        if name in body_of(base):
            return body_of(base)[name]
    return None


def attribute(value: object, name: str) -> Any:
    """Return an object's own attribute, else its class's, else `None`. A property is returned as it is."""
    own = attributes_of(value)
    return own[name] if name in own else class_attribute(type(value), name)


def is_method(value: object) -> bool:
    """Return whether an attribute with this value serves as a method."""
    kind = type(value)
    if is_one_of(kind, FunctionType, MethodType, BuiltinFunctionType, classmethod, partial, partialmethod):
        return True
    return callable(value) and not is_a(value, type) and defining_class(kind, "__get__") is not None


def unwrapped(function: Any) -> Any:
    """Return what stands behind decorators, partials and bound methods."""
    for _ in range(_MOST_WRAPPERS):
        if is_one_of(type(function), MethodType, staticmethod, classmethod):
            function = function.__func__
        elif is_one_of(type(function), partial, partialmethod):
            function = function.func
        elif "__wrapped__" in attributes_of(function):
            function = attributes_of(function)["__wrapped__"]
        else:
            break
    return function


def code_of(function: Any) -> CodeType | None:
    """Return the code that a call of this function or object comes down to, if it is Python's."""
    function = unwrapped(function)
    if type(function) is not FunctionType:
        function = unwrapped(class_attribute(type(function), "__call__"))
    return function.__code__ if type(function) is FunctionType else None


def parts_of(value: object) -> Any:
    """Return an iterator over the items of a list or a tuple, or over the values of a dict. Otherwise `None`."""
    if is_a(value, list):
        return list.__iter__(value)  # type: ignore[arg-type]
    if is_a(value, tuple):
        return tuple.__iter__(value)  # type: ignore[arg-type]
    if is_a(value, dict):
        return iter(dict.values(value))  # type: ignore[arg-type]
    return None
