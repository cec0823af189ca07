"""Works out a length or a property by reading its code, since calling it could change the run.

Most of them are like `return len(self.rows) // self.size`: they look attributes up, measure built-in containers and do
arithmetic. This module follows such bytecode itself, and gives up at anything else, so it can have no effect.
"""

import builtins
import dis
import math
import operator
from collections import deque
from collections.abc import Callable
from functools import lru_cache, partial
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch

from conformance.watching.runtime.places import defined_at
from conformance.watching.runtime.static import (
    attributes_of,
    body_of,
    class_attribute,
    defining_class,
    is_a,
    is_one_of,
    module_of,
)
from conformance.watching.runtime.tensors import shape_of

_DEEPEST = 8
_CONTAINERS = (list, tuple, dict, set, frozenset, range, str, bytes, deque, np.ndarray)
_TABLE_LIBRARIES = ("pandas", "pyarrow", "datasets")
"""Their own `__len__` methods only count rows."""
_PLAIN = (int, float, bool, type(None))
_PURE_FUNCTIONS = (int, float, min, max, math.ceil, math.floor)
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_WITHOUT_EFFECT = ("RESUME", "NOP", "PUSH_NULL", "PRECALL", "TO_BOOL", "NOT_TAKEN", "COPY_FREE_VARS", "EXTENDED_ARG")


class _Unreadable(Exception):
    """Only running the code could tell."""


def length_of(value: object) -> int | None:
    """Return `len(value)`, or `None` if it has none or only its own code could tell."""
    try:
        return _length(value, _DEEPEST)
    except _Unreadable:
        return None


def peek(value: object, name: str, default: Any = None) -> Any:
    """Return an attribute or a simple property, or `default` if it is absent or only its own code could tell."""
    try:
        return _attribute(value, name, _DEEPEST)
    except _Unreadable:
        return default


def _length(value: Any, depth: int) -> int:
    owner = defining_class(type(value), "__len__")
    if owner is None:
        raise _Unreadable
    try:
        if is_one_of(owner, *_CONTAINERS) or _is_a_librarys_table(owner):
            return len(value)
        if owner is torch.Tensor:
            return _shape(value)[0]
    except (TypeError, IndexError) as error:  # It has no dimensions.
        raise _Unreadable from error
    length = _result_of(body_of(owner)["__len__"], value, depth)
    if type(length) is not int and not is_a(length, np.integer):
        raise _Unreadable
    return int(length)


def _is_a_librarys_table(kind: type) -> bool:
    """Return whether a class is from one of `_TABLE_LIBRARIES`. Many projects have a `datasets` of their own."""
    if module_of(kind).partition(".")[0] not in _TABLE_LIBRARIES:
        return False
    return not defined_at(body_of(kind)["__len__"])


def _shape(array: Any) -> tuple[int, ...]:
    shape = shape_of(array) if is_a(array, torch.Tensor) else np.ndarray.__dict__["shape"].__get__(array)
    if shape is None:
        raise _Unreadable
    return tuple(shape)


def _attribute(value: Any, name: str, depth: int) -> Any:
    if name == "shape" and (is_a(value, torch.Tensor) or is_a(value, np.ndarray)):
        return _shape(value)
    if name == "size" and is_a(value, torch.Tensor):
        return _SizeMethod(_shape(value))
    shared = class_attribute(type(value), name)
    if type(shared) is property:
        return _result_of(shared.fget, value, depth)
    if type(shared) is MemberDescriptorType:
        try:
            return shared.__get__(value)
        except AttributeError as error:
            raise _Unreadable from error
    own = attributes_of(value)
    if name in own:
        return own[name]
    is_descriptor = defining_class(type(shared), "__get__") is not None
    if type(value) is ModuleType or defining_class(type(value), name) is None or is_descriptor:
        raise _Unreadable
    return shared


class _SizeMethod:
    """Stands for a tensor's `size`."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape


def _result_of(function: Any, receiver: object, depth: int) -> Any:
    """Return what a method without arguments would."""
    if not depth or type(function) is not FunctionType or function.__code__.co_argcount != 1:
        raise _Unreadable
    try:
        return _Reader(function, receiver, depth - 1).result()
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise _Unreadable from error


@lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [instruction for instruction in dis.get_instructions(code) if instruction.opname not in _WITHOUT_EFFECT]


class _Reader:
    """Follows one function's bytecode, forwards only. Its stack leaves out the markers that Python's calls push."""

    def __init__(self, function: FunctionType, receiver: object, depth: int) -> None:
        self._function = function
        self._depth = depth
        self._variables = {function.__code__.co_varnames[0]: receiver}
        self._stack: list[Any] = []

    def result(self) -> Any:
        resume_at = 0
        for instruction in _instructions(self._function.__code__):
            name = instruction.opname
            if instruction.offset < resume_at:
                continue
            if name == "RETURN_VALUE":
                return self._stack.pop()
            if name == "RETURN_CONST":
                return instruction.argval
            if "JUMP" not in name:
                self._do(instruction)
            elif instruction.argval <= instruction.offset:
                break
            elif self._jumps(name):
                resume_at = instruction.argval
        raise _Unreadable

    def _jumps(self, name: str) -> bool:
        if name == "JUMP_FORWARD":
            return True
        if not name.startswith("POP_JUMP"):
            raise _Unreadable
        value = self._stack.pop()
        if name.endswith("_NONE"):
            return (value is None) != name.endswith("_NOT_NONE")
        return bool(_plain(value)) == name.endswith("_TRUE")

    def _do(self, instruction: dis.Instruction) -> None:
        name = instruction.opname
        argument = instruction.argval
        stack = self._stack
        if _loads_a_constant(instruction):
            stack.append(argument)
        elif name.startswith("LOAD_FAST"):
            stack += [self._variables[variable] for variable in (argument if type(argument) is tuple else [argument])]
        elif name == "STORE_FAST":
            self._variables[argument] = stack.pop()
        elif name == "LOAD_GLOBAL":
            names = self._function.__globals__
            stack.append(names[argument] if argument in names else vars(builtins)[argument])
        elif name == "LOAD_DEREF":
            position = self._function.__code__.co_freevars.index(argument)
            stack.append((self._function.__closure__ or ())[position].cell_contents)
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            stack.append(_attribute(stack.pop(), argument, self._depth))
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argrepr == "[]"):
            key = stack.pop()
            stack.append(_item(stack.pop(), key))
        elif name in ("BINARY_OP", "COMPARE_OP"):
            operate = _OPERATORS[instruction.argrepr if name == "BINARY_OP" else argument]
            right = _plain(stack.pop())
            stack.append(operate(_plain(stack.pop()), right))
        elif name == "CALL":
            arguments = [stack.pop() for _ in range(argument)][::-1]
            stack.append(self._pure(stack.pop())(*arguments))
        else:
            raise _Unreadable

    def _pure(self, function: Any) -> Callable[..., Any]:
        """Return a harmless stand-in for a function that the code calls."""
        if function is len:
            return partial(_length, depth=self._depth)
        if type(function) is _SizeMethod:
            return lambda *axis: _item(function.shape, *axis) if axis else function.shape
        if any(function is known for known in _PURE_FUNCTIONS):
            return lambda *numbers: function(*map(_plain, numbers))
        raise _Unreadable


def _loads_a_constant(instruction: dis.Instruction) -> bool:
    if instruction.opname == "LOAD_COMMON_CONSTANT":
        return instruction.argrepr == repr(instruction.argval)  # Python 3.14 gives its index, and not its value.
    return instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT")


def _plain(value: Any) -> Any:
    """Return a number, whose operators are no code of the user's."""
    if is_one_of(type(value), *_PLAIN) or (is_a(value, np.number) and module_of(type(value)) == "numpy"):
        return value
    raise _Unreadable


def _item(container: Any, key: Any) -> Any:
    if is_one_of(type(container), list, tuple, dict, torch.Size) and is_one_of(type(key), int, str):
        return container[key]
    raise _Unreadable
