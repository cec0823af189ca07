"""Reads the source of the user's loops and models, once, for what no call of torch's shows."""

import ast
import dis
import linecache
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch import nn

from conformance.watching.events import GradientsHooked, Pass
from conformance.watching.gauges.iterators import (
    GENERATORS,
    ITERATORS,
    spent_arguments,
    spent_iterators,
    spent_variables,
)
from conformance.watching.gauges.leftovers import leftovers_in
from conformance.watching.gauges.loop import Loop
from conformance.watching.gauges.syntax import (
    called_name,
    forget_sources,
    names_defined_beside,
    nodes_in,
    receiver_of,
    tree_of,
)
from conformance.watching.gauges.totals import totals_of, windows_of
from conformance.watching.measures.loops import LoopRead
from conformance.watching.measures.numbers import Guarded
from conformance.watching.measures.samples import Cycled
from conformance.watching.measures.settings import GeneratorSpent, IteratorSpent, ResultDropped
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.places import defined_at, programs_frames
from conformance.watching.runtime.static import bases_of, body_of, is_a, is_one_of, unwrapped
from conformance.watching.sensors.loaders import OpenPass
from conformance.watching.sensors.models import modules_of
from spec.profiling.places import is_users, place

_MOST_PASSES = 32
_MOST_FUNCTIONS = 128
_MOST_MODELS = 4
_DEPTH = 3
_OF_TENSORS = frozenset(
    [
        "clamp",
        "clamp_min",
        "clamp_max",
        "masked_fill",
        "masked_scatter",
        "index_fill",
        "index_add",
        "scatter_add",
        "nan_to_num",
        "lerp",
    ]
)
"""Methods that only tensors have, and that return a changed copy."""
_OF_WEIGHTS = frozenset(["add", "sub", "mul", "div", "clip", "renorm", "addcmul", "addcdiv"])
_OF_TORCH = _OF_TENSORS | _OF_WEIGHTS | {"normalize", "softmax", "log_softmax", "sigmoid", "relu", "dropout", "where"}
_WEIGHTS = re.compile(r"(?<!^self)\.(grad|data|weight|bias)$")
_WITHOUT_GRADIENTS = frozenset({"no_grad", "inference_mode", "set_grad_enabled"})
_SUMMING = re.compile(r"Loss\(.*(sum|size_average)")
_GUARDS = frozenset({"isnan", "isinf", "isfinite"})


class SourceGauge:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._passes_left = _MOST_PASSES
        self._loops: dict[tuple[str, int], LoopRead | None] = {}
        self._read: set[tuple[str, int, str]] = set()
        self._models: set[int] = set()
        self._has_own_generators = False

    def note_begin(self, opened: OpenPass) -> None:
        if opened.loader.stage is not None or not self._passes_left:
            return
        self._passes_left -= 1
        frame = next((frame for frame in programs_frames() if is_users(frame.f_code.co_filename)), None)
        if frame is None:
            return
        if _calls_cycle(frame):
            self._context.emit(Cycled(opened.loader))
        key = frame.f_code.co_filename, frame.f_lineno
        if key not in self._loops:
            self._loops[key] = _read_loop(frame.f_code, frame.f_lineno, opened.loader)
            self._read_iterators(frame.f_code, frame.f_lineno, opened.loader)
        if (read := self._loops[key]) is not None:
            self._context.emit(replace(read, loader=opened.loader))

    def _read_iterators(self, code: CodeType, made_at: int, loader: Pass) -> None:
        tree = None if ITERATORS.isdisjoint(code.co_names) else tree_of(code)
        for name, line in spent_iterators(tree, made_at) if tree is not None else ():
            self._context.emit(IteratorSpent(name, loader, self._context.position.when(place(code.co_filename, line))))

    def note_model(self, model: nn.Module) -> None:
        """Read a model that learns, and the functions that are calling it."""
        if id(type(model)) in self._models or len(self._models) >= _MOST_MODELS:
            return
        self._models.add(id(type(model)))
        call = self._context.position.call
        whole = model if call is None or call.model is None else call.model
        kinds = {id(base): base for _, module in modules_of(whole) for base in bases_of(type(module))}
        overrides = [body_of(kind).get(name) for kind in kinds.values() for name in GENERATORS]
        self._has_own_generators |= any(type(method) is FunctionType and defined_at(method) for method in overrides)
        for kind in kinds.values():
            if kind is nn.Module:
                continue
            for name, method in list(body_of(kind).items()):
                if name == "forward" or name.endswith(("_step", "_backward", "_clipping", "_end")):
                    self._read_function(method, body_of(kind), _DEPTH)
        for frame in list(programs_frames()):
            if is_users(frame.f_code.co_filename):
                owner: Any = frame.f_globals.get(frame.f_code.co_qualname.partition(".")[0])
                methods = body_of(owner) if is_a(owner, type) else {}
                self._read_code(frame.f_code, [frame.f_globals, methods], _DEPTH)

    def finish(self) -> None:
        forget_sources()

    def _read_function(self, value: object, methods: Any, depth: int) -> None:
        function = unwrapped(value) if is_one_of(type(value), FunctionType, staticmethod) else None
        if type(function) is FunctionType and is_users(function.__code__.co_filename):
            self._read_code(function.__code__, [function.__globals__, methods], depth)

    def _read_code(self, code: CodeType, tables: list[Any], depth: int) -> None:
        """Read a function, and those of the user's that it defines, or calls by name."""
        key = code.co_filename, code.co_firstlineno, code.co_name
        if key in self._read or len(self._read) >= _MOST_FUNCTIONS:
            return
        self._read.add(key)
        position = self._context.position
        if not _GUARDS.isdisjoint(code.co_names):
            self._context.emit(Guarded(position.when(place(code.co_filename, code.co_firstlineno))))
        if "register_hook" in code.co_names:
            self._context.emit(GradientsHooked())
        tree = None if _OF_TORCH.isdisjoint(code.co_names) else tree_of(code)
        if tree is not None:
            for call in _dropped_calls(tree, names_defined_beside(code)):
                when = position.when(place(code.co_filename, call.lineno))
                self._context.emit(ResultDropped(ast.unparse(call.func), when))
        if not GENERATORS.isdisjoint(code.co_names):
            self._read_generators(code, tables)
        if code.co_name != "<module>":
            for inner in code.co_consts:
                if type(inner) is CodeType:
                    self._read_code(inner, tables, depth)
        if not depth:
            return
        for name in _names_used(code):
            for table in tables:
                self._read_function(table.get(name), tables[-1], depth - 1)

    def _read_generators(self, code: CodeType, tables: list[Any]) -> None:
        tree = tree_of(code)
        if tree is None or self._has_own_generators or not GENERATORS.isdisjoint(names_defined_beside(code)):
            return  # A `parameters` of the user's may return a list.
        found = [(code, spent) for spent in spent_variables(tree)]
        for call in nodes_in(ast.iter_child_nodes(tree)):
            for function in (table.get(called_name(call)) for table in tables):
                if type(function) is not FunctionType or not is_users(function.__code__.co_filename):
                    continue
                called = tree_of(function.__code__)
                if isinstance(call, ast.Call) and isinstance(called, ast.FunctionDef):
                    found += [(function.__code__, spent) for spent in spent_arguments(call, called)]
        for owner, (name, line) in found:
            self._context.emit(GeneratorSpent(name, self._context.position.when(place(owner.co_filename, line))))


def turns_gradients_off(model: nn.Module | None) -> bool:
    """Return whether the user's code in a model may run some of it under `no_grad`."""
    modules = () if model is None else modules_of(model)
    kinds = {id(base): base for _, module in modules for base in bases_of(type(module))}
    methods = [value for kind in kinds.values() for value in body_of(kind).values() if type(value) is FunctionType]
    for method in filter(defined_at, methods):
        is_decorated = unwrapped(method) is not method
        if is_decorated or not _WITHOUT_GRADIENTS.isdisjoint(method.__code__.co_names):
            return True
    return False


def _names_used(code: CodeType) -> list[str]:
    """Return the names that code reads. A module also has those of functions that it only defines."""
    if code.co_name != "<module>":
        return list(code.co_names)
    loads = (step for step in dis.get_instructions(code) if step.opname in ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_ATTR"))
    return list(dict.fromkeys(step.argval for step in loads))


def _calls_cycle(frame: FrameType) -> bool:
    """Return whether the running line calls `itertools.cycle`. Many programs have a sound `cycle` of their own."""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    is_imported = frame.f_globals.get("cycle") is cycle
    return "itertools.cycle(" in line or (is_imported and re.search(r"(?<![\w.])cycle\(", line) is not None)


def _read_loop(code: CodeType, line: int, loader: Pass) -> LoopRead | None:
    tree = tree_of(code)
    loop = None if tree is None else Loop.at(tree, line)
    if loop is None:
        return None
    file = place(code.co_filename, line).rpartition(":")[0]
    totals = tuple(totals_of(loop))
    # An evaluation may have a loss of the same name as training's, which sums.
    if not loop.loss_function and any(map(_SUMMING.search, linecache.getlines(code.co_filename))):
        totals = tuple(total._replace(function="") for total in totals)
    return LoopRead(
        file,
        totals,
        tuple(leftovers_in(loop)),
        loop.loss_function,
        loader,
        loop.scorer,
        tuple(loop.thresholds()),
        tuple(windows_of(loop)),
        loop.may_skip(),
    )


def _dropped_calls(tree: ast.AST, own_names: set[str]) -> Iterator[ast.Call]:
    """Yield the statements that are only a call which returns a new tensor. The user defines `own_names` too."""
    for node in nodes_in(ast.iter_child_nodes(tree)):
        call = node.value if isinstance(node, ast.Expr) else None
        if not isinstance(call, ast.Call) or (receiver := receiver_of(call)) is None:
            continue
        if any(keyword.arg in ("out", "inplace", None) for keyword in call.keywords):
            continue
        name = called_name(call)
        owner = ast.unparse(receiver)
        if owner in ("torch", "F"):
            is_dropped = name in _OF_TORCH and not any(ast.unparse(value) == "True" for value in call.args)
        elif _WEIGHTS.search(owner):
            is_dropped = name in _OF_TENSORS or name in _OF_WEIGHTS
        else:  # A module of the user's may have a method of that name, which needs no arguments.
            is_dropped = name in _OF_TENSORS - own_names and owner != "self" and bool(call.args or call.keywords)
        if is_dropped:
            yield call
