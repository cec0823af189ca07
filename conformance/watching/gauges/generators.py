"""Finds out, inside a loader's workers, which random generators the dataset draws from, and their states."""

import random
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import islice
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any
from zlib import crc32

import numpy as np
import numpy.random  # Now, since an import in the middle of the run could find a `secrets.py` of the program's.
import torch

from conformance.watching.runtime.static import attributes_of, bases_of, body_of, is_a, is_one_of, module_of, parts_of
from conformance.watching.runtime.values import bytes_on_host, unseen

_MOST_OBJECTS = 512
_MOST_PARTS = 16
_MOST_GENERATORS = 16
TORCHS = "torch's global generator"
_GLOBAL = ("Python's `random`", "NumPy's global generator", TORCHS)
_State = tuple[int, int]
"""Checksums of a generator's whole state, and of its stream."""


def before_first_fetch(makers: Any) -> Callable[[], list[tuple[str, int, int, bool]]]:
    """Return a function that gives the fields of a `Draws` for each generator that has been used since."""
    generators = _global_generators()
    global_ids = set(map(id, generators.values()))
    generators |= {name: found for name, found in _generators_in(makers).items() if id(found) not in global_ids}
    before = {name: _state_of(generator) for name, generator in generators.items()}

    def after_first_fetch() -> list[tuple[str, int, int, bool]]:
        after = {name: _state_of(generator) for name, generator in generators.items()}
        return [
            (name, before[name][0], after[name][1], name in _GLOBAL) for name in after if after[name] != before[name]
        ]

    return after_first_fetch


def global_states() -> dict[str, int]:
    """Return a checksum of each global generator's state, by its name."""
    return {name: _state_of(generator)[0] for name, generator in _global_generators().items()}


def _global_generators() -> dict[str, Any]:
    methods: list[Any] = [random.random, numpy.random.rand, torch.default_generator.seed]
    return {name: method.__self__ for name, method in zip(_GLOBAL, methods, strict=True)}


def _is_generator(value: Any) -> bool:
    if is_a(value, torch.Generator):
        return bool(value.device.type == "cpu")
    if is_a(value, random.Random):
        return not is_a(value, random.SystemRandom)
    is_numpys = module_of(type(value)).startswith("numpy.random")
    return is_numpys and (is_a(value, np.random.RandomState) or is_a(value, np.random.Generator))


def _state_of(generator: Any) -> _State:
    if is_a(generator, torch.Generator):
        with unseen():
            return crc32(bytes_on_host(torch.Generator.get_state(generator))), torch.Generator.initial_seed(generator)
    if is_a(generator, random.Random):
        words = random.Random.getstate(generator)[1]
        return hash(words), hash(words[:-1])
    state = generator.bit_generator.state if is_a(generator, np.random.Generator) else generator.get_state(legacy=False)
    inner = state["state"]
    stream = next(inner[name] for name in ("inc", "key", "state") if name in inner)
    whole = [
        np.asarray(part).tobytes() if is_a(part, np.ndarray) else part for part in (*inner.values(), *state.values())
    ]
    return crc32(repr(whole).encode()), crc32(stream.tobytes() if is_a(stream, np.ndarray) else repr(stream).encode())


def _generators_in(makers: Any) -> dict[str, Any]:
    """Return, by their names, the generators that a dataset or its transforms hold, or that their code refers to."""
    found: dict[str, Any] = {}
    seen = {id(makers)}
    waiting = deque([makers])
    sets_position = False
    while waiting and len(seen) < _MOST_OBJECTS and len(found) < _MOST_GENERATORS:
        holder = waiting.popleft()
        sets_position |= _sets_position(holder)
        for name, value in _held_by(holder):
            if id(value) in seen or is_a(value, type) or is_a(value, ModuleType) or is_a(value, torch.Tensor):
                continue
            if _is_generator(value):
                label = f"the generator `{name}`"
                found[f"{label} ({len(found) + 1})" if label in found else label] = value
            elif _is_plain_data(value):
                continue
            else:
                waiting.append(value)
            seen.add(id(value))
    return {name: one for name, one in found.items() if not (sets_position and is_a(one, np.random.Generator))}


def _sets_position(value: Any) -> bool:
    """Return whether this is a function that moves a NumPy generator to a place in its stream, as by an index.

    Such a generator's state does not show whether workers draw the same numbers.
    """
    names = value.__code__.co_names if type(value) is FunctionType else ()
    return "bit_generator" in names and ("advance" in names or value.__name__ in ("__getitem__", "__call__"))


def _is_plain_data(value: Any) -> bool:
    is_built_in = module_of(type(value)).partition(".")[0] in ("builtins", "numpy")
    return is_built_in and parts_of(value) is None and not is_one_of(type(value), FunctionType, MethodType)


def _held_by(value: Any) -> list[tuple[str, Any]]:
    if (parts := parts_of(value)) is not None:
        return [("[...]", part) for part in islice(parts, _MOST_PARTS)]
    if type(value) is FunctionType:
        names = [name for name in value.__code__.co_names if name in value.__globals__]
        cells = zip(value.__code__.co_freevars, map(_contents_of, value.__closure__ or ()), strict=True)
        return [*((name, value.__globals__[name]) for name in names), *cells]
    if type(value) is MethodType:
        return [("self", value.__self__), ("method", value.__func__)]
    if type(value) is partial:
        return [("func", value.func), ("args", value.args), *value.keywords.items()]
    held = list(attributes_of(value).items())
    for base in bases_of(type(value)):
        if not module_of(base).startswith(("torch.", "builtins", "typing")):
            held += list(body_of(base).items())
    return held


def _contents_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None
