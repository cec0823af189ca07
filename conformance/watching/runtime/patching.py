"""Wraps the program's calls, so that a wrapper cannot be told from what it wraps.

A wrapper is compiled with the very parameters of its function, and shares its name, defaults and globals. So
signatures, errors for wrong arguments, pickles and TorchScript find what they would without it.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from threading import get_ident
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple
from weakref import ref

from torch.compiler import is_dynamo_compiling

from conformance.watching.runtime.guard import Arguments, Enter, Guard, Keywords, Leave, Observer
from conformance.watching.runtime.static import body_of, class_attribute, dict_of, unwrapped
from conformance.watching.runtime.torch_private import never_compile
from spec.profiling.patches import Patches, looking_like
from spec.profiling.places import WRAPPER_FILE

# Compiled code sees the function alone. The rest is `Observer.before` and `after`, written out: a step has a dozen
# wrappers, and two more calls in each would be a tenth of the watcher's cost. Each handler is put in a variable, since
# Python takes `_observer_.enter(...)` for a method's call, and searches the class at every one.
_TEMPLATE = """
def enclosing(_function_, _observer_, _is_compiling_, _get_ident_, _exception_, _any_exception_):
    def wrapper({parameters}):
        if _is_compiling_() or _observer_ is None:
            return _function_({arguments})
        _guard_ = _observer_.guard
        _token_ = None
        if _guard_.thread == _get_ident_() or (_observer_.on_any_thread and _guard_.thread is not None):
            _handle_ = _observer_.enter
            try:
                _token_ = _handle_(({positional}), {{{keywords}}})
            except _exception_:
                _guard_.fault()
        try:
            _result_ = _function_({arguments})
        except _any_exception_ as _error_:
            _observer_.failed(_token_, _error_)
            raise
        if _token_ is not None and _guard_.thread is not None:
            _handle_ = _observer_.leave
            try:
                _handle_(_token_, _result_, None)
            except _exception_:
                _guard_.fault()
        return _result_
"""
_CONSTANTS = {
    "_is_compiling_": CellType(is_dynamo_compiling),
    "_get_ident_": CellType(get_ident),
    "_exception_": CellType(Exception),
    "_any_exception_": CellType(BaseException),
}
"""All wrappers share these. A wrapper's globals are the function's, where any name may mean something else."""
CALLBACK_DEPTH = 2
"""How many frames lie between the function given to `Patcher.callback` and the library's code that calls back."""
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class _Parameters(NamedTuple):
    positional: tuple[str, ...] = ()
    positional_only: int = 0
    star: str = "args"
    keyword_only: tuple[str, ...] = ()
    double_star: str = "kwargs"


@dataclass(frozen=True, slots=True)
class _Wrapped:
    """A wrapper that is in place. A call takes it away.

    It is held weakly, since a class that the program makes in a function may lead to a whole model.
    """

    owner: Callable[[], Any]
    name: str
    wrapper: Callable[[], FunctionType | None]
    was_inherited: bool

    def __call__(self) -> None:
        owner = self.owner()
        wrapper = self.wrapper()
        # If someone has replaced the wrapper since, putting the function back would drop their replacement.
        if owner is None or wrapper is None or vars(owner).get(self.name) is not wrapper:
            return
        if self.was_inherited:
            delattr(owner, self.name)
        elif cell := cell_of(wrapper, "_function_"):
            setattr(owner, self.name, cell.cell_contents)


def argument(args: Arguments, kwargs: Keywords, position: int, name: str, default: Any = None) -> Any:
    """Return one argument of an observed call, however it was passed."""
    return args[position] if len(args) > position else kwargs.get(name, default)


def can_wrap(function: FunctionType) -> bool:
    """Return whether a call does the function's work. That of a generator or a coroutine only begins it."""
    return not function.__code__.co_flags & _SUSPENDS


def observed(function: Callable[..., Any], observer: Observer) -> FunctionType:
    """Return a function that calls `function` between the observer's `before` and `after`."""
    if type(function) is FunctionType:
        template = _template(_parameters_of(function.__code__))
        code = template.replace(co_name=function.__code__.co_name, co_qualname=function.__code__.co_qualname)
        namespace = function.__globals__
    else:  # Asking a callable object for its name or signature could run the user's code.
        code = _template(_Parameters())
        namespace = globals()
    cells = {"_function_": CellType(function), "_observer_": CellType(observer), **_CONSTANTS}
    wrapper = FunctionType(code, namespace, closure=tuple(cells[name] for name in code.co_freevars))
    never_compile(wrapper, nor_what_it_calls=False)
    if type(function) is FunctionType:
        wrapper.__defaults__ = function.__defaults__
        wrapper.__kwdefaults__ = function.__kwdefaults__
        looking_like(function, wrapper)
    else:
        vars(wrapper)["__wrapped__"] = function
    return wrapper


def cell_of(function: Any, variable: str) -> CellType | None:
    """Return the cell in which a closure keeps a variable, if it has one of that name."""
    if type(function) is not FunctionType or variable not in function.__code__.co_freevars:
        return None
    assert function.__closure__ is not None
    return function.__closure__[function.__code__.co_freevars.index(variable)]


class Patcher(Patches):
    """Puts wrappers in place, and takes them away again."""

    def __init__(self, guard: Guard) -> None:
        super().__init__()
        self._guard = guard
        self._latest: dict[tuple[int, str], _Wrapped] = {}
        """By the owner's id and the name."""
        self._after_pruning = 0

    def observed(
        self, function: Callable[..., Any], enter: Enter, leave: Leave | None = None, *, on_any_thread: bool = False
    ) -> FunctionType:
        """Return `function` with `enter` before each call and `leave` after it."""
        return observed(function, Observer(self._guard, enter, leave, on_any_thread=on_any_thread))

    def callback(self, act: Enter, *, on_any_thread: bool = False) -> Callable[..., Any]:
        """Return a function to register with a library. It returns `act`'s answer, or `None` after a fault."""
        guard = self._guard
        never_compile(unwrapped(act), nor_what_it_calls=True)

        def call(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or guard.thread is None or not (on_any_thread or guard.thread == get_ident()):
                return None
            try:
                return act(args, kwargs)
            except Exception:
                guard.fault()
                return None

        never_compile(call, nor_what_it_calls=False)
        return call

    def wrap(
        self, owner: Any, name: str, enter: Enter, leave: Leave | None = None, *, on_any_thread: bool = False
    ) -> None:
        """Observe the calls of a class's method, or of a module's private function, until `undo`."""
        function = class_attribute(owner, name) if isinstance(owner, type) else getattr(owner, name)
        own = body_of(owner) if isinstance(owner, type) else vars(owner)
        wrapper = self.observed(function, enter, leave, on_any_thread=on_any_thread)
        wrapped = self._latest[id(owner), name] = _Wrapped(ref(owner), name, ref(wrapper), name not in own)
        self.on_undo(wrapped)
        setattr(owner, name, wrapper)
        if len(self._undo) > 2 * self._after_pruning:
            self._undo = [act for act in self._undo if not _is_gone(act)]
            self._latest = {key: wrapped for key, wrapped in self._latest.items() if not _is_gone(wrapped)}
            self._after_pruning = len(self._undo)

    def has_wrapped(self, owner: type, name: str) -> bool:
        wrapped = self._latest.get((id(owner), name))
        return wrapped is not None and wrapped.owner() is owner and wrapped.wrapper() is not None

    def set_cell(self, cell: CellType, value: Any) -> None:
        """Change a variable of a closure until `undo`. The function itself stays the same object."""
        before = cell.cell_contents
        cell.cell_contents = value
        self.on_undo(lambda: setattr(cell, "cell_contents", before))

    def set_own(self, target: object, name: str, value: Any) -> None:
        """Give an object an attribute of its own until `undo`, past any `__setattr__`."""
        own = dict_of(target)
        before = {key: old for key, old in dict.items(own) if key == name}
        dict.__setitem__(own, name, value)

        def put_back() -> None:
            if dict.get(own, name) is value and before:
                dict.update(own, before)
            elif dict.get(own, name) is value:
                dict.__delitem__(own, name)

        self.on_undo(put_back)

    def undo(self) -> None:
        self._latest.clear()
        super().undo()


def _is_gone(act: Callable[[], None]) -> bool:
    return isinstance(act, _Wrapped) and act.wrapper() is None


def _parameters_of(code: CodeType) -> _Parameters:
    names = iter(code.co_varnames)
    positional = tuple(next(names) for _ in range(code.co_argcount))
    keyword_only = tuple(next(names) for _ in range(code.co_kwonlyargcount))
    star = next(names) if code.co_flags & inspect.CO_VARARGS else ""
    double_star = next(names) if code.co_flags & inspect.CO_VARKEYWORDS else ""
    return _Parameters(positional, code.co_posonlyargcount, star, keyword_only, double_star)


@cache
def _template(parameters: _Parameters) -> CodeType:
    """Return the code of a wrapper with these parameters."""
    declared = list(parameters.positional)
    if parameters.positional_only:
        declared.insert(parameters.positional_only, "/")
    if parameters.star or parameters.keyword_only:
        declared += [f"*{parameters.star}", *parameters.keyword_only]
    positional = list(parameters.positional)
    if parameters.star:
        positional.append(f"*{parameters.star}")
    passed = [f"{name}={name}" for name in parameters.keyword_only]
    keywords = [f"{name!r}: {name}" for name in parameters.keyword_only]
    if parameters.double_star:
        for words in (declared, passed, keywords):
            words.append(f"**{parameters.double_star}")
    source = _TEMPLATE.format(
        parameters=", ".join(declared),
        arguments=", ".join(positional + passed),
        positional="".join(f"{name}, " for name in positional),
        keywords=", ".join(keywords),
    )
    return _inner_code(_inner_code(compile(source, WRAPPER_FILE, "exec")))


def _inner_code(code: CodeType) -> CodeType:
    return next(constant for constant in code.co_consts if isinstance(constant, CodeType))
