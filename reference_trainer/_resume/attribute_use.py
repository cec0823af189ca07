"""Tells from a class's code which attributes are the working memory of loading, and so must not be restored.

A dataset may note which shard it has open, or which samples it has cached. Restoring such a note without the thing
itself would give wrong samples, where leaving both alone gives right ones.
"""

import dis
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import pairwise
from types import CodeType, FunctionType

_LIBRARIES = frozenset(
    (*sys.stdlib_module_names, "torch", "torchdata", "numpy", "pandas", "pyarrow", "datasets", "litdata")
) | {"pydantic", "pydantic_core", "reference_trainer"}
_LOADING = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "__len__", "forward")
_ADDING = ("append", "extend", "add", "update", "setdefault", "insert")


@dataclass
class AttributeUse:
    """Names of attributes, by what the methods that load samples do with them."""

    assigned: set[str] = field(default_factory=set)
    advanced: set[str] = field(default_factory=set)
    """Those of the assigned ones whose new value follows from the old, as a cursor's does."""
    filled: set[str] = field(default_factory=set)
    """Containers that they put things into."""
    tallied: set[str] = field(default_factory=set)
    """Those that they count up or append to, and that no method reads. They have no say in the samples."""
    assigned_anywhere: set[str] = field(default_factory=set)
    """Those that any method but `__init__` assigns."""
    mentioned: set[str] = field(default_factory=set)
    """Every name in any method."""


def is_from_library(definition: type | FunctionType) -> bool:
    """Whether it belongs to Python, to torch, or to a library whose inner workings are best left alone."""
    return str(getattr(definition, "__module__", "")).partition(".")[0] in _LIBRARIES


def code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield the code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


def methods_of(kind: type) -> Iterator[tuple[str, FunctionType]]:
    """Yield the functions of the class and its bases that are the program's own, with their names."""
    for base in kind.__mro__:
        if is_from_library(base):
            continue
        for name, function in list(vars(base).items()):
            if isinstance(function, property):
                function = function.fget
            if isinstance(function, cached_property):
                function = function.func
            if isinstance(function, staticmethod | classmethod):
                function = function.__func__
            while isinstance(function, FunctionType):
                yield name, function
                function = vars(function).get("__wrapped__")


@lru_cache(maxsize=256)
def attribute_use(kind: type) -> AttributeUse:
    """Read the bytecode of the class's own methods, and return what they do with each attribute."""
    use = AttributeUse()
    methods = [(name, code) for name, function in methods_of(kind) for code in code_objects(function.__code__)]
    loading = _called_from(set(_LOADING), methods)
    read: set[str] = set()
    for name, code in methods:
        use.mentioned.update(code.co_names)
        noted = use if name in loading else AttributeUse()
        _note_accesses(code, noted, read)
        if name != "__init__":
            use.assigned_anywhere |= noted.assigned
    use.tallied -= read
    use.assigned.update(name for name in loading if isinstance(getattr(kind, name, None), cached_property))
    return use


@lru_cache(maxsize=1024)
def global_assignments(code: CodeType) -> dict[str, bool]:
    """Return each global that the code assigns, with whether it also reads it for anything but the new value."""
    if not any(dis.opmap["STORE_GLOBAL"] in inner.co_code[::2] for inner in code_objects(code)):
        return {}  # As for nearly all code, which is slow to take apart.
    instructions = [instruction for inner in code_objects(code) for instruction in dis.get_instructions(inner)]
    stores = {(found.argval, _line(found.positions)) for found in instructions if found.opname == "STORE_GLOBAL"}
    loads = {(found.argval, _line(found.positions)) for found in instructions if found.opname == "LOAD_GLOBAL"}
    read = {name for name, _ in loads - stores}
    return {name: name in read for name in sorted({name for name, _ in stores})}


def _called_from(entries: set[str], methods: list[tuple[str, CodeType]]) -> set[str]:
    """Return the names that those methods mention, directly or through one another."""
    while True:
        reached = entries.union(*(code.co_names for name, code in methods if name in entries)) - {"__init__"}
        if reached == entries:
            return reached
        entries = reached


def _note_accesses(code: CodeType, use: AttributeUse, read: set[str]) -> None:
    """Add what the code does with attributes to `use`, and the names that it reads to `read`.

    Instructions are matched by their place in the source, which changes less between Pythons than their order.
    """
    instructions = [instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"]
    assignments = [found for found in instructions if found.opname == "STORE_ATTR"]
    stores = {(found.argval, found.positions) for found in assignments}
    item_stores = {_start(found) for found in instructions if found.opname == "STORE_SUBSCR"}
    for instruction, following in pairwise(instructions):
        if instruction.opname != "LOAD_ATTR":
            continue
        name = instruction.argval
        if (name, instruction.positions) in stores:  # `self.name += 1` loads and stores at one place.
            stores.remove((name, instruction.positions))
            use.tallied.add(name)
        elif following.opname in ("LOAD_ATTR", "LOAD_METHOD") and following.argval in _ADDING:
            use.tallied.add(name)
            use.filled.add(name)
        else:
            read.add(name)
            if any(_is_in_value_of(store, instruction) for store in assignments):
                use.advanced.add(name)
            if _start(instruction) in item_stores:
                use.filled.add(name)
    use.assigned.update(name for name, _ in stores)


def _is_in_value_of(store: dis.Instruction, load: dis.Instruction) -> bool:
    """Whether the attribute is read on the right of its own assignment: further along the line, and earlier in time."""
    line, column = _start(store)
    load_line, load_column = _start(load)
    is_further_right = line == load_line and (load_column or 0) > (column or 0)
    return store.argval == load.argval and is_further_right and load.offset < store.offset


def _line(positions: dis.Positions | None) -> int | None:
    return None if positions is None else positions.lineno


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    positions = instruction.positions or dis.Positions()
    return positions.lineno, positions.col_offset
