"""Finds what a loader's parts work with: transforms, `collate_fn`s, and generators and lists that code names."""

from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from reference_trainer._base.closures import closure_of
from reference_trainer._base.randomness import is_generator
from reference_trainer._resume.attribute_use import code_objects, is_from_library, methods_of
from reference_trainer.datamodule import DataModule
from reference_trainer.module import Module

_DEPTH = 12
_WIDTH = 64
"""A longer container is the data itself, unless it holds datasets or generators."""
_MOST_OBJECTS = 20_000
_ATOMS = frozenset((type(None), bool, int, float, str, bytes))
DATA_PARTS = (Dataset, Sampler, DataLoader)


class Found(NamedTuple):
    path: str
    value: Any
    is_part: bool
    """Whether it is a piece of the pipeline, whose attributes count. Otherwise it is a generator or a sequence."""


class _Visit(NamedTuple):
    path: str
    value: Any
    depth: int
    is_in_pipeline: bool
    """Whether only attributes of parts, and containers, lead to it."""


def reachable_from(parts: Iterable[tuple[str, Any]], seen: set[int]) -> Iterator[Found]:
    """Yield what the parts lead to, the nearest first, and add the id of everything on the way to `seen`."""
    queue = deque(_Visit(path, part, _DEPTH, is_in_pipeline=True) for path, part in parts)
    alive: list[Any] = []  # An id is unique only while its object lives.
    while queue and len(alive) < _MOST_OBJECTS:
        visit = queue.popleft()
        for name, value, is_named_by_code in _references(visit.value) if visit.depth else ():
            if type(value) in _ATOMS or id(value) in seen:
                continue
            seen.add(id(value))
            alive.append(value)
            path = f"{visit.path}.{name}"
            is_in_pipeline = visit.is_in_pipeline and not is_named_by_code
            is_part = isinstance(value, DATA_PARTS) or (is_in_pipeline and _is_stage(value))
            if is_part:
                yield Found(path, value, is_part=True)
            elif is_generator(value) or (is_named_by_code and isinstance(value, list | np.ndarray | Tensor)):
                yield Found(path, value, is_part=False)
            is_container = isinstance(value, dict | list | tuple | partial)
            queue.append(_Visit(path, value, visit.depth - 1, is_part or (is_in_pipeline and is_container)))


def _is_stage(value: Any) -> bool:
    """Whether it is an object that samples pass through or come from, such as a transform."""
    if isinstance(value, Module | DataModule | type | FunctionType | dict | list | tuple) or is_generator(value):
        return False
    if is_from_library(type(value)):
        return isinstance(value, nn.Sequential | nn.ModuleList)
    return hasattr(value, "__dict__") and any(hasattr(type(value), name) for name in ("__call__", "__iter__"))


def _references(value: Any) -> Iterator[tuple[str, Any, bool]]:
    """Yield what the value holds, with its name, and whether it is code that names it."""
    if isinstance(value, dict | list | tuple):
        yield from _members(value)
    elif isinstance(value, FunctionType):
        yield from ((name, member, True) for name, member in _named_by(value))
    elif isinstance(value, partial):
        yield "func", value.func, False
        yield from ((str(key), member, True) for key, member in (*enumerate(value.args), *value.keywords.items()))
    elif isinstance(value, type):
        for base in value.__mro__:
            for name, member in () if is_from_library(base) else list(vars(base).items()):
                if not name.startswith("__"):
                    yield name, member, True
        yield from ((name, function, True) for name, function in methods_of(value))
    elif hasattr(type(value), "__self__") and not isinstance(value, ModuleType):  # A bound method.
        yield "self", value.__self__, False
        yield "func", getattr(value, "__func__", None), True
    elif _is_open(value):
        yield from ((name, member, False) for name, member in list(vars(value).items()))
        if not isinstance(value, Module | DataModule):
            yield "class", type(value), True


def _members(container: Any) -> Iterator[tuple[str, Any, bool]]:
    items = container.items() if isinstance(container, dict) else enumerate(container)
    for key, member in items:
        if len(container) > _WIDTH and not (isinstance(member, DATA_PARTS) or is_generator(member)):
            return
        if type(key) in (int, str):
            yield str(key), member, False


def _is_open(value: Any) -> bool:
    """Whether the program may have put something of its own among the object's attributes."""
    if not hasattr(value, "__dict__") or isinstance(value, ModuleType | Tensor) or is_generator(value):
        return False
    return isinstance(value, (*DATA_PARTS, nn.Module, SimpleNamespace, Namespace)) or not is_from_library(type(value))


def _named_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the defaults, captured variables and globals of a function of the program's."""
    if is_from_library(function):
        return
    yield from ((f"default{place}", value) for place, value in enumerate(function.__defaults__ or ()))
    yield from (function.__kwdefaults__ or {}).items()
    yield from closure_of(function).items()
    names = list(dict.fromkeys(name for code in code_objects(function.__code__) for name in code.co_names))
    for name in names:
        value = function.__globals__.get(name)
        if isinstance(value, ModuleType):  # As in `utils.RNG`.
            members = ((inner, vars(value).get(inner)) for inner in names)
            yield from ((f"{name}.{inner}", member) for inner, member in members if is_generator(member))
        else:
            yield name, value
