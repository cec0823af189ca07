"""Finds what a loader's parts work with: transforms, `collate_fn`s, and generators and lists that code names."""

import random
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from reference_trainer._base.closures import closure_of
from reference_trainer._base.randomness import is_generator
from reference_trainer._resume.attribute_use import code_objects, global_assignments, is_from_library, methods_of
from reference_trainer.datamodule import DataModule
from reference_trainer.module import Module

_DEPTH = 12
_WIDTH = 64
"""A longer container is the data itself, unless it holds datasets, iterators or generators."""
_MOST_OBJECTS = 100_000
_ATOMS = frozenset((type(None), bool, int, float, str, bytes))
DATA_PARTS = (Dataset, Sampler, DataLoader)


@dataclass(eq=False)
class Loose:
    """Stands for a generator or a sequence that is no part's attribute, such as a captured variable."""

    value: Any


@dataclass(eq=False)
class Globals:
    """Stands for the globals that a function assigns, such as a generator that it makes on first use."""

    space: dict[str, Any]
    names: list[str]
    counters: list[str]
    """Those that a stream counts its passes in."""


class Found(NamedTuple):
    """Something whose state is to be followed, with the path of names that leads to it."""

    path: str
    value: Any
    is_part: bool
    """Whether its attributes count. Otherwise it is a generator or a sequence."""


_Reference = tuple[str, Any, bool]
"""A name, the value under it, and whether it is code that names it. Plain tuples, since there can be very many."""


class _Visit(NamedTuple):
    """An object that the search has yet to look into. `depth` is how many more levels it may go down."""

    path: str
    value: Any
    depth: int
    is_in_pipeline: bool
    """Whether only attributes of parts, and containers, lead to it."""
    is_helper: bool = False
    """Whether it is some other object that a part holds, such as an index. Only its rearranged lists count."""


def reachable_from(parts: Iterable[tuple[str, Any]], seen: set[int]) -> Iterator[Found]:
    """Yield what the parts lead to, the nearest first, and add the id of everything on the way to `seen`."""
    queue = deque(_Visit(path, part, _DEPTH, is_in_pipeline=True) for path, part in parts)
    alive: list[Any] = []  # An id is unique only while its object lives.
    while queue and len(alive) < _MOST_OBJECTS:
        visit = queue.popleft()
        if not visit.depth:
            continue
        for name, value, is_named_by_code in _readable_references(visit.value):
            if type(value) in _ATOMS or id(value) in seen:
                continue
            seen.add(id(value))
            alive.append(value)
            path = f"{visit.path}.{name}"
            is_in_pipeline = visit.is_in_pipeline and not is_named_by_code
            kind = type(value)  # `isinstance` would ask a proxy for its class.
            is_part = issubclass(kind, (*DATA_PARTS, Globals)) or (is_in_pipeline and _is_stage(kind))
            is_loose = is_named_by_code or visit.is_helper
            if is_part and hasattr(value, "__dict__"):
                yield Found(path, value, is_part=True)
            elif is_generator(value) or (is_loose and issubclass(kind, list | np.ndarray | Tensor)):
                yield Found(path, value, is_part=False)
            is_container = issubclass(kind, dict | list | tuple | partial)
            if kind is not Globals:
                is_helper = is_in_pipeline and not (is_part or is_container or issubclass(kind, Module | DataModule))
                stays_in_pipeline = is_part or (is_in_pipeline and is_container)
                queue.append(_Visit(path, value, visit.depth - 1, stays_in_pipeline, is_helper))


def _is_stage(kind: type) -> bool:
    """Whether samples pass through such an object or come from it, as with a transform, or it holds their settings."""
    if issubclass(kind, Module | DataModule | type | dict | list | tuple | random.Random):
        return False
    if is_from_library(kind):
        return issubclass(kind, nn.Sequential | nn.ModuleList | SimpleNamespace | Namespace)
    defined = {name for base in kind.__mro__ for name in vars(base)}
    return "__dict__" in defined and not defined.isdisjoint(
        ("__call__", "__iter__", "__next__", "__dataclass_fields__")
    )


def _readable_references(value: Any) -> list[_Reference]:
    try:
        return list(_references(value))
    except Exception:  # Looking at the program's objects must never end its run.
        return []


def _references(value: Any) -> Iterator[_Reference]:
    """Yield what the value holds, with its name, and whether it is code that names it."""
    kind = type(value)
    if issubclass(kind, dict | list | tuple):
        yield from _members(value)
    elif kind is FunctionType:
        yield from ((name, member, True) for name, member in _named_by(value))
    elif kind is partial:
        yield "func", value.func, False
        yield from ((str(key), member, True) for key, member in (*enumerate(value.args), *value.keywords.items()))
    elif issubclass(kind, type):
        for base in value.__mro__:
            if is_from_library(base):
                continue
            for name, member in list(vars(base).items()):
                if not name.startswith("__"):
                    yield name, member, True
        yield from ((name, function, True) for name, function in methods_of(value))
    elif hasattr(kind, "__self__"):  # A bound method.
        yield "self", value.__self__, False
        yield "func", getattr(value, "__func__", None), True
    elif _is_open(kind):
        yield from ((name, member, False) for name, member in _attributes(value))
        if not issubclass(kind, Module | DataModule):
            yield "class", kind, True


def _attributes(value: Any) -> list[tuple[str, Any]]:
    """Return the attributes in the value's `__dict__` and in its slots, without running its `__getattr__`."""
    found = []
    for base in type(value).__mro__:
        body = vars(base)
        if "__dict__" in body:
            with suppress(AttributeError):
                found += list(body["__dict__"].__get__(value).items())
        if "__slots__" not in body:
            continue
        for name, member in body.items():
            if isinstance(member, MemberDescriptorType):
                with suppress(AttributeError):  # A slot may be empty.
                    found.append((name, member.__get__(value)))
    return found


def _members(container: Any) -> Iterator[_Reference]:
    """Yield a dict's, list's or tuple's members. A subclass's own methods are passed by, since they may load data."""
    base: Any = next(base for base in (dict, list, tuple) if issubclass(type(container), base))
    is_long = base.__len__(container) > _WIDTH
    entries = base.items(container) if base is dict else enumerate(base.__iter__(container))
    for key, member in entries:
        if is_long and not (issubclass(type(member), (*DATA_PARTS, Iterator)) or is_generator(member)):
            return
        if type(key) in (int, str):
            yield str(key), member, False


def _is_open(kind: type) -> bool:
    """Whether the program may have put something of its own among the attributes of such an object."""
    if issubclass(kind, ModuleType | Tensor | random.Random):
        return False
    return issubclass(kind, (*DATA_PARTS, nn.Module, SimpleNamespace, Namespace)) or not is_from_library(kind)


def _named_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the defaults, captured variables and globals of a function of the program's."""
    if is_from_library(function):
        return
    yield from ((f"default{place}", value) for place, value in enumerate(function.__defaults__ or ()))
    yield from (function.__kwdefaults__ or {}).items()
    yield from closure_of(function).items()
    if assigned := global_assignments(function.__code__):
        counters = [name for name, is_read in assigned.items() if is_read and function.__name__ == "__iter__"]
        yield "<globals>", Globals(function.__globals__, list(assigned), counters)
    names = list(dict.fromkeys(name for code in code_objects(function.__code__) for name in code.co_names))
    for name in [name for name in names if name not in assigned]:
        value = function.__globals__.get(name)
        if type(value) is ModuleType:  # As in `utils.RNG`.
            members = ((inner, vars(value).get(inner)) for inner in names)
            yield from ((f"{name}.{inner}", member) for inner, member in members if is_generator(member))
        else:
            yield name, value
