"""Finds out whether old graphs are kept alive, and which of the user's variables grow with the run."""

import linecache
import re
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple
from weakref import ref

import numpy as np
import torch

from conformance.watching.events import When
from conformance.watching.measures.course import Hoard
from conformance.watching.runtime.nodes import LEAF, Node, inputs_of, is_torchs, kind_of, nodes_of
from conformance.watching.runtime.places import programs_frames
from conformance.watching.runtime.static import attributes_of, body_of, code_of, is_a, is_one_of, module_of
from conformance.watching.runtime.tensors import tensors_in
from spec.profiling.places import is_users, place

_MARK = "hook-conformance"
_DEEPEST = 16
_MOST_MARKS = 64
_MANY = 8
_PASSES_PER_MARK = 4
_MOST_VARIABLES = 5000
_MOST_HOARDS = 3
_GROWS = r"\b{name}\b(\[.*\])?\s*(\.(append|extend|add|update)\(|\+=|=.*\b{name}\b)|\b{name}\[.*\]\s*=[^=]"
"""A line that makes a variable grow."""


class _Mark:
    """A mark on a node of a graph. It lives as long as that node."""


class Marked(NamedTuple):
    mark: Callable[[], _Mark | None]
    passes: int
    when: When


class KeptGraphs:
    """Leaves a mark in some steps' graphs, and sees which marks outlive their steps."""

    def __init__(self) -> None:
        self._marked: list[Marked] = []
        self._next_mark = 0

    def mark(self, roots: Any, passes: int, when: When) -> None:
        if passes < self._next_mark or len(self._marked) >= _MOST_MARKS:
            return
        self._next_mark = passes + max(_PASSES_PER_MARK, passes // 16)
        for root in nodes_of(roots)[:1]:
            node = _early_node(root)
            if is_torchs(node) and kind_of(node) != LEAF and _MARK not in node.metadata:
                mark = node.metadata[_MARK] = _Mark()
                self._marked.append(Marked(ref(mark), passes, when))

    def oldest(self) -> Marked | None:
        """Return the oldest graph that is alive, if many are."""
        self._marked = [marked for marked in self._marked if marked.mark() is not None]
        return self._marked[0] if len(self._marked) >= _MANY else None


def _early_node(node: Node) -> Node:
    """Return a node some way into the model, which whatever is computed from the model's output keeps alive too."""
    for _ in range(_DEEPEST):
        earlier = [inner for inner in inputs_of(node) if inner is not None and kind_of(inner) not in (LEAF, "T")]
        if not earlier:
            break
        node = earlier[0]
    return node


def find_hoards(model: object, steps: int) -> list[Hoard]:
    """Search the variables of the user's running functions, and the attributes of a trainer's `model`."""
    frames = [frame for frame in programs_frames() if is_users(frame.f_code.co_filename)]
    files = [frame.f_code.co_filename for frame in frames]
    variables = [("", model)]
    for frame in frames:
        variables += list(frame.f_locals.items())
        variables += list(frame.f_globals.items())
    found: dict[int, Hoard] = {}
    for name, value, own_files in islice(_with_attributes(variables), _MOST_VARIABLES):
        keeps_graphs = _keeps_graphs(value)
        if (keeps_graphs or _keeps_arrays(value, steps)) and id(value) not in found:
            found[id(value)] = Hoard(name, _line_that_grows(name, [*own_files, *files]), keeps_graphs)
    return sorted(found.values(), key=lambda hoard: (not hoard.keeps_graphs, not hoard.place))[:_MOST_HOARDS]


def _with_attributes(variables: list[tuple[str, Any]]) -> Iterator[tuple[str, Any, list[str]]]:
    """Yield each variable, and what the user's objects and small dicts hold, with the files of an object's class."""
    for name, value in variables:
        if type(name) is not str or name.startswith("__") or is_a(value, type):
            continue
        yield name, value, []
        if is_a(value, dict) and dict.__len__(value) < _MANY * _MANY:
            for inner in list(dict.values(value)):
                yield name, inner, []
        elif not module_of(type(value)).startswith(("builtins", "torch.")):
            codes = filter(None, map(code_of, list(body_of(type(value)).values())))
            files = [code.co_filename for code in codes if is_users(code.co_filename)][:1]
            if files:
                for attribute, inner in list(attributes_of(value).items()):
                    yield attribute, inner, files


def _last_items(value: Any, least: int) -> list[Any]:
    for kind in (list, deque):
        if is_one_of(type(value), kind) and len(value) >= least:
            return [value[len(value) // 2], value[-1]]
    if is_a(value, dict) and dict.__len__(value) >= least:
        return list(islice(reversed(dict.values(value)), 2))
    return []


def _keeps_graphs(value: Any) -> bool:
    if is_a(value, torch.Tensor):
        return _is_a_long_sum(value)
    items = _last_items(value, _MANY)
    return bool(items) and all(nodes_of(tensors_in(item)) for item in items)


def _is_a_long_sum(tensor: torch.Tensor) -> bool:
    nodes = nodes_of([tensor])
    for _ in range(3 * _MANY):
        if not nodes or kind_of(nodes[0]) not in ("Add", "Mul", "Cat"):
            return False
        nodes = [inner for inner in inputs_of(nodes[0]) if inner is not None]
    return True


def _keeps_arrays(value: Any, steps: int) -> bool:
    items = _last_items(value, max(_MANY, steps // 2))
    return bool(items) and all(is_a(item, np.ndarray) or tensors_in(item) for item in items)


def _line_that_grows(name: str, files: list[str]) -> str:
    pattern = re.compile(_GROWS.format(name=re.escape(name)))
    for file in dict.fromkeys(files):
        for number, line in enumerate(linecache.getlines(file), 1):
            if pattern.search(line.partition("#")[0]):
                return place(file, number)
    return ""
