"""Puts a span around each hook of a trainer's call, and judges whether and in what order they ran.

A hook is wrapped on its object's class, and only for the length of the call, so that nothing of the watcher's is
copied or saved with the object.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from operator import getitem
from types import FunctionType
from typing import Any, NamedTuple

from conformance.rules import Violation
from conformance.rules.lifecycle import LifecycleOrder
from conformance.rules.transfer import TransferOnce
from conformance.trace import BatchId, Event, Kind, When
from conformance.watching.loaders import Loaders, fetch_row
from conformance.watching.optimizers import Optimizers
from conformance.watching.session import EntryPoint, Session, defined_at, on_any_thread
from spec.spelling import closest

_SYNONYMS = {"val": "validation", "valid": "validation", "begin": "start"}


class Parts(NamedTuple):
    session: Session
    loaders: Loaders
    optimizers: Optimizers


@dataclass(eq=False)
class Hook:
    host: Any
    name: str
    row: str
    place: str
    """Empty unless the user defined it."""
    before: Callable[["Hook", tuple[Any, ...], dict[str, Any]], None] | None = None
    after: Callable[["Hook", Any, BaseException | None], None] | None = None
    calls: int = 0

    @cached_property
    def title(self) -> str:
        return self.row.partition("]")[2]


class HookedCall(EntryPoint):
    """A call of a trainer that has stages and hooks."""

    def __init__(self, parts: Parts, row: str) -> None:
        super().__init__(row)
        self.session, self.loaders, self.optimizers = parts
        self.hooks: list[Hook] = []
        self.running: list[Hook] = []
        self.called_at = self.session.here()
        self.loaders.begin_entry_point()
        self.steps: Counter[str] = Counter()
        self._tables: dict[tuple[type, str], dict[int, Hook]] = {}
        self._labels: dict[int, str] = {}
        self._classes: Counter[str] = Counter()

    def finish(self, *, succeeded: bool) -> None:
        """Judge what can be judged only now."""

    def hook_failed(self) -> None:
        """A hook has raised an exception."""

    def fetch_row(self, loader: Any) -> str | None:
        return fetch_row(self.stage or "train")

    def is_new(self, host: Any) -> bool:
        return host is not None and id(host) not in self._labels

    def row_of(self, owner: str, host: Any, name: str) -> str:
        if id(host) not in self._labels:
            kind = type(host).__name__
            self._classes[kind] += 1
            self._labels[id(host)] = kind if self._classes[kind] == 1 else f"{kind}#{self._classes[kind]}"
        return f"[{owner}]{self._labels[id(host)]}.{name}"

    def wrap(self, owner: str, host: Any, name: str, before: Any = None, after: Any = None) -> Hook:
        method = getattr(host, name)
        hook = Hook(host, name, self.row_of(owner, host, name), defined_at(method), before, after)
        self.hooks.append(hook)
        function, key = inspect.getattr_static(host, name), (type(host), name)
        if key in self._tables and name not in getattr(host, "__dict__", ()):
            self._tables[key][id(host)] = hook
        elif isinstance(function, FunctionType) and name not in getattr(host, "__dict__", ()):
            table = self._tables[key] = {id(host): hook}

            def enter(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hook | None:
                found = table.get(id(args[0])) if args else None
                return found and self._enter(found, args[1:], kwargs)

            self.patches.set(type(host), name, self.session.observe(function, enter, self._leave))
        elif hasattr(host, "__dict__"):
            observed = self.session.observe(method, lambda args, kwargs: self._enter(hook, args, kwargs), self._leave)
            self.patches.set(host, name, _Assigned(method, observed))
        return hook

    def _enter(self, hook: Hook, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hook | None:
        if self.session.entry is not self or hook in self.running:
            return None
        hook.calls += 1
        if hook.before is not None:
            hook.before(hook, args, kwargs)
        self.running.append(hook)
        self.in_hook = True
        self.session.start(hook.row)
        return hook

    def _leave(self, hook: Hook, result: Any, error: BaseException | None) -> None:
        self.session.stop(hook.row)
        self.running.remove(hook)
        self.in_hook = bool(self.running)
        if error is not None:
            self.hook_failed()
        if hook.after is not None:
            hook.after(hook, result, error)

    def count_step(self, batches_taken: int = 1, **more: Any) -> None:
        session, stage = self.session, self.stage or "train"
        if session.is_examining:
            session.catch_up()
        self.steps[stage] += 1
        session.emit(Kind.STEP, stage, stage=stage, trains=True, batches_taken=batches_taken, **more)

    def report_hook(self, hook: Hook, *, came: bool, why: str = "") -> None:
        when = self.session.when(hook.place)
        self.session.emit(Kind.HOOK_DEFINED, hook.title, calls=hook.calls, came=came, why=why, when=when)


def patch_entry_point(parts: Parts, owner: Any, name: str, begin: Callable[..., EntryPoint | None]) -> None:
    """`begin` gets the call's arguments by name."""
    session, signature = parts.session, inspect.signature(getattr(owner, name))

    def enter(args: tuple[Any, ...], kwargs: dict[str, Any]) -> EntryPoint | None:
        session.adopt_thread()
        try:
            arguments = signature.bind(*args, **kwargs).arguments
        except TypeError:
            return None  # The call itself will say what is wrong.
        entry = begin(arguments) if session.is_watched_thread() else None
        if entry is not None:
            session.begin(entry)
        return entry

    def leave(entry: EntryPoint, _: Any, error: BaseException | None) -> None:
        try:
            if isinstance(entry, HookedCall):
                entry.finish(succeeded=error is None)
        finally:
            session.end(entry)
            if session.entry is None:
                parts.loaders.end_all(only_trainers=True)

    session.patch(owner, name, on_any_thread(enter), leave)


class _Assigned:
    """A wrapper for a hook that is an attribute of its object. A copy of that object gets the bare hook."""

    def __init__(self, hook: Any, observed: Any) -> None:
        self._hook, self._observed = hook, observed
        self.__wrapped__ = getattr(hook, "__wrapped__", hook) if not inspect.ismethod(hook) else hook

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._observed(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "__deepcopy__":
            raise AttributeError(name)
        return getattr(vars(self)["_hook"], name)

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, ((self._hook,), 0)


def own_methods(host: Any, is_library: Callable[[type], bool]) -> dict[str, Any]:
    """Those that are not a base class's defaults. No property is evaluated."""
    spaces = [vars(kind) for kind in reversed(type(host).__mro__[:-1]) if not is_library(kind)]
    found = {name: value for space in (*spaces, getattr(host, "__dict__", {})) for name, value in space.items()}
    return {name: value for name, value in found.items() if inspect.isroutine(value) or hasattr(value, "func")
            if not hasattr(value, "attrname")}  # fmt: skip


def meant_hook(name: str, known: Collection[str], methods: dict[str, Any]) -> str | None:
    """The hook that a method was probably meant to be, unless the object's own code uses it."""
    codes = [getattr(inspect.unwrap(each), "__code__", None) for other, each in methods.items() if other != name]
    if name.startswith("_") or any(name in code.co_names for code in codes if code):
        return None
    is_event = name.startswith("on_")
    by_spelling = {_respelt(each): each for each in known}
    close = [by_spelling[each] for each in closest(_respelt(name), by_spelling, cutoff=0.8 if is_event else 0.88)]
    is_helper = close and not is_event and (name.startswith(f"{close[0]}_") or close[0] in methods)
    return close[0] if close and not is_helper else None


def _respelt(name: str) -> str:
    return "_".join(_SYNONYMS.get(word, word) for word in name.split("_"))


class Order:
    """The suite's lifecycle rule, for one object's hooks in one call."""

    def __init__(self, session: Session, entry_point: str, sites: Iterable[str]) -> None:
        judged = frozenset(sites)
        self._session, self._judged = session, judged
        self._rule = LifecycleOrder(
            entry_point, {}, defined=lambda site: str(site) in judged, judged=judged, nested=False
        )
        self._broken: tuple[str, When] | None = None
        self._previous = ""
        self.is_judged = True
        """A run that is stopped or skips a batch on request leaves starts without ends."""

    def see(self, site: str, title: str, inside: str | None = None) -> None:
        """`inside` names the hook that has called this one. The lifecycle puts none of these inside another."""
        if self.is_judged and self._broken is None and site in self._judged:
            if not self._rule.take(site) or inside:
                self._session.catch_up()
                where = f"inside {inside}" if inside else f"after {self._previous or 'no other hook'}"
                self._broken = f"{title} ran out of turn, {where}", self._session.when(self._session.here())
            self._previous = title

    def settle(self, place: str, *, succeeded: bool) -> None:
        if self._broken is None and succeeded and self.is_judged and self._previous:
            for violation in self._rule.violations():
                self._broken = f"the call ended without {violation.expected}", self._session.when(place)
        if self._previous:
            found = [Violation("", self._broken[0], when=self._broken[1])] if self._broken else []
            self._session.judgement.settle("order/lifecycle", found)


class Transfers:
    """The suite's rule of one transfer for each batch. A batch is known by the step that gets it."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._rules: dict[Hook, TransferOnce] = {}
        self._calls: dict[Hook, int] = {}
        self._extra_at: dict[Hook, str] = {}
        self._first: dict[Hook, Violation] = {}
        self._harmless: set[Hook] = set()
        self._batches = 0

    def judge(self, hook: Hook, *, is_harmless: bool = False) -> None:
        self._harmless |= {hook} if is_harmless else set()
        self._rules[hook] = TransferOnce(hook.name)

    def ran(self, hook: Hook) -> None:
        self._calls[hook] = self._calls.get(hook, 0) + 1
        if self._calls[hook] == 2:
            self._extra_at[hook] = self._session.here()

    def end_batch(self, stage: str | None) -> None:
        """`None` for a batch that no step got."""
        self._batches += stage is not None
        for hook, rule in self._rules.items() if stage else ():
            if (calls := self._calls.get(hook, 0)) == 1:
                continue  # The rule would learn nothing from it.
            batch = [BatchId(stage or "", 0, self._batches)]
            for _ in range(calls):
                rule.see(Event(Kind.ENTER, hook.name, 0, 0, {"arguments": {"batch": batch}}))
            rule.see(Event(Kind.STEP, "", 0, 0, {"batches": batch}))
            if hook not in self._first:
                self._session.catch_up()
                seen = (
                    f"{hook.title} {f'ran {calls} times' if calls else 'did not run'} on a batch of the {stage} stage"
                )
                when = self._session.when(self._extra_at.get(hook) or hook.place or self._session.here())
                self._first[hook] = Violation("", seen, when=when, is_note=hook in self._harmless)
        self._calls.clear()

    def settle(self) -> None:
        if self._batches and self._rules:
            broken = [hook for hook, rule in self._rules.items() if any(rule.violations())]
            self._session.judgement.settle("transfer/once", [self._first[hook] for hook in broken])
