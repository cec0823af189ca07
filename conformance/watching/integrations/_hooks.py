"""Puts a span around each hook of a trainer's call.

A hook is wrapped on a class, and only for the length of the call, so that nothing of the watcher's is copied or saved
with its object.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count
from operator import getitem
from types import FunctionType, ModuleType
from typing import Any

from conformance.watching.events import BatchEnd, CallEnd, CutShort, Defined, Hook, HookCall, When
from conformance.watching.integration import Integration
from conformance.watching.runtime.guard import Arguments, Enter, Keywords
from conformance.watching.runtime.patching import Patcher, can_wrap
from conformance.watching.runtime.places import defined_at
from conformance.watching.runtime.position import TrainerCall
from conformance.watching.runtime.static import (
    attribute,
    attributes_of,
    bases_of,
    body_of,
    class_name,
    defining_class,
    is_method,
)
from conformance.watching.sensors.loaders import batch_use, fetch_row
from spec.signatures import signature_of

_call_numbers = count()
_Ending = tuple[str | None, tuple[Hook, ...], When | None]
"""A `BatchEnd`'s stage, transfers and place of a repeated transfer. A plain tuple is quicker to make at every step."""


@dataclass(eq=False, slots=True)
class WrappedHook:
    """A hook, with its object and what has been seen of it."""

    hook: Hook
    host: Any
    owner: str
    """As in the profile's rows: "Module", "Callback" and so on."""
    row: str
    before: Callable[["WrappedHook", Arguments], None] | None = None
    after: Callable[["WrappedHook", Any, BaseException | None], None] | None = None
    calls: int = 0
    name: str = field(init=False)
    usual_call: HookCall = field(init=False)
    """The event for a call by the trainer, which repeats at every step."""

    def __post_init__(self) -> None:
        self.name = self.hook.name
        self.usual_call = HookCall(self.hook)

    def defined(self, occasion: str | None, obstacle: str = "") -> Defined:
        return Defined(self.hook.title, self.hook.place, self.calls, occasion, obstacle)


class HookedCall(TrainerCall):
    """A call of a trainer that has hooks."""

    is_over = False
    """Once it is, the object has no other attribute. A wrapper that the program has kept may still lead here."""

    def __init__(self, integration: Integration, row: str) -> None:
        super().__init__(row)
        self.number = next(_call_numbers)
        self.context = integration.context
        self.sensors = integration.sensors
        self.patcher = Patcher(self.context.guard)
        """Its wrappers last as long as the call."""
        self.hooks: list[WrappedHook] = []
        self.running: list[WrappedHook] = []
        self.stepped_stages: set[str] = set()
        self._position = self.context.position
        self._spans = self.context.spans
        self._emit = self.context.emit
        self._use = batch_use("", None)
        """The event of the latest step."""
        self._transfers: tuple[Hook, ...] = ()
        self._repeated_at: When | None = None
        self._latest_ending: _Ending | None = None
        self._tables: dict[tuple[int, str], dict[int, WrappedHook]] = {}
        """For a class's id and a method: the hooks that the method stands for, by their objects' ids."""
        self._labels: dict[int, str] = {}
        self._classes: Counter[str] = Counter()

    def begin(self) -> None:
        self.context.sampling.examine()
        self.sensors.loaders.enter_call()
        self.context.position.enter(self)
        self.context.spans.start_call(self.row)

    def end(self, *, succeeded: bool) -> None:
        context = self.context
        try:
            self.finish(succeeded=succeeded)
        finally:
            self.patcher.undo()
            context.position.leave()
            context.spans.stop_call(self.row)
            self.sensors.loaders.leave_call()
            # The call and its hooks refer to each other, and would keep the model until the next collection.
            for table in self._tables.values():
                table.clear()
            vars(self).clear()
            self.is_over = True

    def finish(self, *, succeeded: bool) -> None:
        """Emit what can be told only at the call's end."""
        self.emit_end(succeeded=succeeded)

    def emit_end(self, *, succeeded: bool, defined: Iterable[Defined] = (), occasions: Iterable[str] = ()) -> None:
        when = self.context.position.when(self.called_at)
        self.context.emit(CallEnd(self.number, succeeded, tuple(defined), frozenset(occasions), when))

    def cut_short(self) -> None:
        self.context.emit(CutShort(self.number))

    def hook_failed(self) -> None:
        """Take note that a hook has raised an exception."""

    def fetch_row(self, loader: Any) -> str | None:
        return fetch_row(self.stage or "train")

    def count_step(self, stage: str) -> None:
        if self.context.sampling.is_examining:
            self.context.position.ask_trainer()
        if stage != self._use.stage:
            self.stepped_stages.add(stage)
            self._use = batch_use(stage, stage)
        emit = self._emit
        emit(self._use)

    def note_transfer(self, wrapped: WrappedHook) -> None:
        """Say that a transfer hook has been given the current batch."""
        if wrapped.hook in self._transfers:
            self._repeated_at = self._repeated_at or self.context.position.now()
        self._transfers += (wrapped.hook,)

    def end_batch(self, stage: str | None) -> None:
        ending = stage, self._transfers, self._repeated_at
        if ending != self._latest_ending:
            self._latest_ending = ending
            self._emit(BatchEnd(self.number, *ending))
        self._transfers = ()
        self._repeated_at = None

    def is_new(self, host: Any) -> bool:
        return host is not None and id(host) not in self._labels

    def title_of(self, host: Any, name: str) -> str:
        if id(host) not in self._labels:
            kind = class_name(host)
            self._classes[kind] += 1
            self._labels[id(host)] = kind if self._classes[kind] == 1 else f"{kind}#{self._classes[kind]}"
        return f"{self._labels[id(host)]}.{name}"

    def wrap(self, owner: str, host: Any, name: str, site: str = "") -> WrappedHook | None:
        """Time a method of one object until the call ends. Return `None` if it has no such method to time."""
        method = attribute(host, name)
        is_assigned = name in attributes_of(host)
        if not (callable(method) if is_assigned else is_method(method)):
            return None
        if type(method) is FunctionType and not can_wrap(method):
            return None
        hook = Hook(self.number, name, self.title_of(host, name), id(host), defined_at(method), site)
        wrapped = WrappedHook(hook, host, owner, f"[{owner}]{hook.title}")
        self.hooks.append(wrapped)
        if type(method) is FunctionType and not is_assigned:
            self._wrap_on_class(wrapped)
        elif attributes_of(host):
            bound = method if is_assigned else _bind(method, host)
            table = self._tables[id(host), name] = {id(None): wrapped}
            enter = self._entry_to(table)
            observed = self.patcher.observed(bound, lambda args, _: enter((None, *args), {}), self._leave)
            self.patcher.set_own(host, name, _Assigned(bound, observed))
        return wrapped

    def _wrap_on_class(self, wrapped: WrappedHook) -> None:
        kind = type(wrapped.host)
        if wrapped.hook.place:  # Wrapping a library's default where it stands would make it look overridden.
            kind = defining_class(kind, wrapped.name) or kind
        key = id(kind), wrapped.name
        if key not in self._tables:
            self._tables[key] = {}
            self.patcher.wrap(kind, wrapped.name, self._entry_to(self._tables[key]), self._leave)
        self._tables[key][id(wrapped.host)] = wrapped

    def _entry_to(self, table: dict[int, WrappedHook]) -> Enter:
        """Return what runs before a method that stands for these hooks."""

        def enter(args: Arguments, _: Keywords) -> WrappedHook | None:
            wrapped = table.get(id(args[0])) if args else None
            if wrapped is None or self._position.call is not self or wrapped in self.running:
                return None
            wrapped.calls += 1
            if (before := wrapped.before) is not None:
                before(wrapped, args[1:])
            self.running.append(wrapped)
            self.in_hook = True
            self._spans.start(wrapped.row)
            return wrapped

        return enter

    def _leave(self, wrapped: WrappedHook, result: Any, error: BaseException | None) -> None:
        self._spans.stop(wrapped.row)
        self.running.remove(wrapped)
        self.in_hook = bool(self.running)
        if error is not None:
            self.hook_failed()
        if (after := wrapped.after) is not None:
            after(wrapped, result, error)


def wrap_entry_point(
    integration: Integration, owner: type | ModuleType, name: str, begin: Callable[[dict[str, Any]], HookedCall | None]
) -> None:
    """Observe a trainer's entry point. `begin` gets its arguments by name, and returns the call to follow."""
    context = integration.context
    # Only the names: a default or an annotation may lead back to a class that should be free to go.
    names = list(signature_of(getattr(owner, name)).parameters)

    def enter(args: Arguments, kwargs: Keywords) -> HookedCall | None:
        context.adopt_thread()
        if not context.guard.is_watched_thread():
            integration.sensors.note_other_thread()
            return None
        call = begin(dict(zip(names, args, strict=False)) | kwargs)
        if call is not None:
            call.begin()
        return call

    context.patcher.wrap(
        owner, name, enter, lambda call, _, error: call.end(succeeded=error is None), on_any_thread=True
    )


def own_methods(host: Any, is_library: Callable[[type], bool]) -> dict[str, Any]:
    """Return an object's methods by name, without the defaults of the library's base classes."""
    spaces = [body_of(kind) for kind in reversed(bases_of(type(host))[:-1]) if not is_library(kind)]
    found = {name: value for space in (*spaces, attributes_of(host)) for name, value in space.items()}
    return {name: value for name, value in found.items() if is_method(value)}


def _bind(descriptor: Any, host: Any) -> Any:
    get = getattr(type(descriptor), "__get__", None)
    return descriptor if get is None else get(descriptor, host, type(host))


class _Assigned:
    """A wrapper for a hook that is an attribute of its object. A copy of that object gets the bare hook."""

    def __init__(self, hook: Any, observed: Any) -> None:
        self._hook = hook
        self._observed = observed
        self.__wrapped__ = attributes_of(hook).get("__wrapped__", hook) if type(hook) is FunctionType else hook

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._observed(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "__deepcopy__":
            raise AttributeError(name)
        return getattr(vars(self)["_hook"], name)

    def __eq__(self, other: object) -> bool:
        return bool(self._hook == (other._hook if isinstance(other, _Assigned) else other))

    def __hash__(self) -> int:
        return hash(self._hook)

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, ((self._hook,), 0)
