"""Finds what a running job keeps, by walking from the variables of its frames."""

import logging
import random
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path
from types import FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from conformance.watching.runtime.places import programs_frames
from conformance.watching.runtime.static import attributes_of, class_name, is_a, is_one_of, module_of
from conformance.watching.sensors.models import children_of
from spec.profiling.places import is_users

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_MOST_OBJECTS = 30_000
_DEEPEST = 8
_MOST_ITEMS = 32
_MOST_TENSORS = 4096
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_CLOSED = ("conformance.", "spec.", "threading", "multiprocessing", "argparse", "tqdm", "rich", "pandas", "torch.fx")
"""The objects of these modules hold nothing that training depends on."""


class FoundObject(NamedTuple):
    path: str
    value: Any
    depth: int = 0
    is_own: bool = True
    """Whether it is the user's variable, or an attribute of a module, an optimizer or an object of the user's."""


@dataclass
class Inventory:
    """Each thing is listed once, under the shortest path to it."""

    modules: dict[str, nn.Module] = field(default_factory=dict)
    """Those that are no part of another."""
    optimizers: list[Optimizer] = field(default_factory=list)
    schedulers: list[LRScheduler] = field(default_factory=list)
    scalers: list[torch.amp.GradScaler] = field(default_factory=list)
    generators: dict[str, Any] = field(default_factory=dict)
    collections: dict[str, dict[Any, torch.Tensor]] = field(default_factory=dict)
    """Lists and dicts that hold only tensors."""
    variables: dict[str, Any] = field(default_factory=dict)
    """Numbers, tensors, arrays, and the lengths of containers."""


def take_inventory() -> Inventory:
    """Walk breadth first from the program's variables, and list what training may depend on."""
    inventory = Inventory()
    waiting = deque(_roots())
    seen: dict[int, Any] = {}
    parts: set[int] = set()
    for _ in range(_MOST_OBJECTS):
        if not waiting:
            break
        found = waiting.popleft()
        value = found.value
        if is_one_of(type(value), int, float, bool) or is_a(value, np.number):
            if found.is_own:
                inventory.variables[found.path] = value
        elif id(value) not in seen and value is not None and type(value) is not str:
            seen[id(value)] = value
            _file(found, inventory)
            if is_a(value, nn.Module):
                parts.update(id(child) for _, child in children_of(value))
            if found.depth < _DEEPEST or is_a(value, nn.Module):
                waiting += _inside(found)
    inventory.modules = {path: module for path, module in inventory.modules.items() if id(module) not in parts}
    return inventory


def _roots() -> Iterator[FoundObject]:
    """Yield the user's variables from the outermost frame inwards, and then the objects at work in libraries."""
    frames = list(programs_frames())[::-1]
    taken: set[str] = set()
    for frame in frames:
        if is_users(frame.f_code.co_filename):
            for name, value in _variables(frame):
                yield FoundObject(f"{frame.f_code.co_name}.{name}" if name in taken else name, value)
                taken.add(name)
    done = {id(frame.f_globals) for frame in frames if frame.f_code.co_name == "<module>"}
    for module_name in sorted(filter(_is_users_module, list(sys.modules))):
        variables = attributes_of(sys.modules[module_name])
        if id(variables) not in done:
            for name, value in sorted(variables.items()):
                if not name.startswith("__"):
                    yield FoundObject(f"{module_name}.{name}", value, depth=1)
        done.add(id(variables))
    for frame in frames:
        filename = frame.f_code.co_filename
        if not is_users(filename) and "rehearsing" not in filename and "self" in frame.f_locals:
            yield FoundObject(class_name(frame.f_locals["self"]), frame.f_locals["self"], depth=1, is_own=False)


@cache
def _is_users_module(name: str) -> bool:
    """Return whether a module is the user's, and not in a folder of installed packages, whatever that is called."""
    file = attributes_of(sys.modules.get(name)).get("__file__")
    if not isinstance(file, str) or not is_users(file):
        return False
    path = Path(file)
    levels = name.count(".") + (path.stem == "__init__")
    return name == "__main__" or levels >= len(path.parents) or not _has_installed_packages(path.parents[levels])


@cache
def _has_installed_packages(folder: Path) -> bool:
    return any(folder.glob("*.dist-info"))


def _variables(frame: FrameType) -> list[tuple[str, Any]]:
    variables = [(name, value) for name, value in frame.f_locals.items() if not name.startswith("__")]
    return [(class_name(value) if name == "self" else name, value) for name, value in sorted(variables)]


def _file(found: FoundObject, inventory: Inventory) -> None:
    """List an object in the part of the inventory for its kind, if there is one."""
    path = found.path
    value = found.value
    if is_a(value, nn.Module):
        inventory.modules[path] = value
    elif is_a(value, Optimizer) and "param_groups" in attributes_of(value):
        inventory.optimizers.append(value)
    elif is_a(value, LRScheduler):
        inventory.schedulers.append(value)
    elif is_a(value, torch.amp.GradScaler):
        inventory.scalers.append(value)
    elif any(is_a(value, kind) for kind in GENERATORS) and not is_a(value, random.SystemRandom):
        inventory.generators[path] = value
    elif is_a(value, torch.Tensor) or type(value) is np.ndarray:
        if found.is_own:
            inventory.variables[path] = value
    elif (items := _items(value, _MOST_TENSORS)) is not None:
        if items and all(is_a(item, torch.Tensor) for _, item in items):
            inventory.collections[path] = dict(items)
        if found.is_own and not is_a(value, tuple):
            inventory.variables[f"len({path})"] = len(value)


def _items(value: Any, most: int) -> list[tuple[Any, Any]] | None:
    """Return a container's first items with their keys, without running the user's code. `None` is no container."""
    if is_a(value, dict):
        return [(key, item) for key, item in islice(dict.items(value), most) if is_one_of(type(key), str, int)]
    for kind in (list, tuple, deque):
        if is_a(value, kind):
            return list(enumerate(islice(kind.__iter__(value), most)))
    return None


def _inside(found: FoundObject) -> list[FoundObject]:
    """Return the objects that this one leads to."""
    path, value, depth, is_own = found
    if (items := _items(value, _MOST_ITEMS)) is not None:
        return [FoundObject(f"{path}[{key!r}]", item, depth + 1, is_own) for key, item in items]
    if type(value) is MethodType:
        return [FoundObject(path, value.__self__, depth + 1, is_own)]
    if type(value) is GeneratorType or type(value) is FunctionType:
        return [FoundObject(f"{path}.{name}", item, depth + 1) for name, item in _enclosed(value)]
    kind = module_of(type(value))
    if any(is_a(value, closed) for closed in (type, ModuleType, torch.Tensor, logging.Logger)):
        return []
    if kind.startswith(_CLOSED):
        return []
    attributes = attributes_of(value)
    is_own = is_a(value, nn.Module) or is_a(value, Optimizer) or _is_users_module(kind)
    inside = []
    if is_a(value, nn.Module):
        inside = [FoundObject(f"{path}.{name}", child, depth) for name, child in children_of(value)]
        attributes = {name: item for name, item in attributes.items() if name not in _OF_EVERY_MODULE}
        if kind.startswith("torch.nn."):  # Its numbers are fixed settings, but for those that a schedule may set.
            attributes = {name: item for name, item in attributes.items() if name in ("p", "momentum")}
    elif is_a(value, Optimizer):
        attributes = {name: item for name, item in attributes.items() if name not in ("state", "param_groups")}
    return inside + [FoundObject(f"{path}.{name}", item, depth + 1, is_own) for name, item in list(attributes.items())]


def _enclosed(value: Any) -> list[tuple[str, Any]]:
    """Return the variables of a suspended generator, or of a closure, of the user's."""
    if type(value) is GeneratorType:
        frame = value.gi_frame
        return _variables(frame) if frame is not None and is_users(frame.f_code.co_filename) else []
    if not is_users(value.__code__.co_filename):
        return []
    enclosed = []
    for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
        try:
            enclosed.append((name, cell.cell_contents))
        except ValueError:  # It has not been assigned yet.
            continue
    return enclosed
