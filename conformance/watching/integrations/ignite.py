"""Ignite's engines. An engine does not say whether it trains, so its rows are named by what it turns out to do."""

import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from conformance.trainer_events import IGNITE
from conformance.watching.events import Defined, Hook, HookCall, HooksFound
from conformance.watching.integration import Integration
from conformance.watching.integrations._hooks import HookedCall, wrap_entry_point
from conformance.watching.runtime.guard import Arguments
from conformance.watching.runtime.places import defined_at
from conformance.watching.runtime.reading import peek
from conformance.watching.runtime.spans import Fetching
from conformance.watching.runtime.static import attributes_of, class_name, code_of, defining_class, unwrapped
from conformance.watching.sensors.loaders import fetch_row
from spec.profiling.patches import looking_like

_HANDLERS = "_event_handlers"
_PROCESS = "_process_function"
_FIRE = "_fire_event"
_STOPS = ("TERMINATE", "TERMINATE_SINGLE_EPOCH", "INTERRUPT", "EXCEPTION_RAISED")
_FETCH_STARTS = "GET_BATCH_STARTED"
_WHOLE_RUN = "a whole run"
"""The occasion of a handler whose event was never fired."""
_MOST_ENGINES = 16


@dataclass
class _Role:
    """What the engines with one process function do. One that is made anew for each epoch keeps its rows."""

    number: int
    trains: bool = False

    def entry_point_row(self) -> str:
        return "[Trainer].fit" if self.trains else "[Trainer].validate"

    def fetch_row(self, ending: str) -> str:
        return f"{fetch_row('train' if self.trains else 'val')}_{ending}"


class Ignite(Integration):
    modules = ("ignite.engine.engine",)
    packages = ("ignite",)

    def attach(self, module: ModuleType) -> None:
        self._events: type = module.Events
        self._roles: dict[int, _Role] = {}
        original = getattr(module.Engine, _FIRE)
        announce = self.context.patcher.callback(self._before_event)

        def fire(self: Any, event_name: Any, *event_args: Any, **event_kwargs: Any) -> None:
            stand_in = announce(self, event_name)
            original(self if stand_in is None else stand_in, event_name, *event_args, **event_kwargs)
            if stand_in is not None and _name_of(event_name) == _FETCH_STARTS:
                stand_in.start_fetch()

        wrap_entry_point(self, module.Engine, "run", self._begin)
        self.context.patcher.set(module.Engine, _FIRE, looking_like(original, fire))

    def _begin(self, arguments: dict[str, Any]) -> HookedCall:
        self.context.position.name_trainer("ignite", sys.modules["ignite"].__version__)
        self.context.spans.add_phases({"process": "forward", "prepare_batch": "transfer"})
        engine = arguments["self"]
        key = id(code_of(getattr(engine, _PROCESS)))
        if key not in self._roles and len(self._roles) >= _MOST_ENGINES:
            key = 0
        return _Run(self, engine, self._events, self._roles.setdefault(key, _Role(len(self._roles))))

    def _before_event(self, args: Arguments, _: object) -> "_StandIn | None":
        run = self.context.position.call
        return run.before_event(args[1]) if isinstance(run, _Run) and run.engine is args[0] else None


class _Run(HookedCall):
    def __init__(self, integration: Ignite, engine: Any, events: type, role: _Role) -> None:
        super().__init__(integration, f"[Trainer].run_{role.number}")
        context = self.context
        self.engine = engine
        self._events = events
        self._role = role
        self._is_nested = context.position.call is not None
        self._is_whole = not engine.state.iteration or engine.state.epoch == engine.state.max_epochs
        """False for a run that goes on from an earlier one, or is stopped."""
        self._moments = {
            name: Hook(self.number, name, name, site=f"callback.on_train_{moment}") for name, moment in IGNITE.items()
        }
        self._handlers: dict[tuple[int, Any], tuple[Any, Any]] = {}
        self._ran: set[tuple[int, Any]] = set()
        """Handlers without their wrappers, which Ignite's own profiler adds and removes during a run."""
        self._titles: dict[str, int] = {}
        self._fired: set[Any] = set()
        self._fetch_row = f"[Loop].engine_{role.number}"
        self._fetching: Fetching | None = None
        self._stand_in = _StandIn(engine, self._timed_handlers, self.patcher.callback(self._start_fetch))
        self._safely_timed = self.patcher.callback(lambda args, _: self._timed(*args))
        if self._is_whole:
            context.emit(HooksFound("fit", tuple(self._moments.values())))
        context.spans.name_later(self.row, role.entry_point_row)
        for ending in ("iter", "next"):
            context.spans.name_later(f"{self._fetch_row}_{ending}", partial(role.fetch_row, ending))
        process = getattr(engine, _PROCESS)
        self._process_row = f"[Module]{_title(process)}.process"
        process = _with_cell(
            process, "prepare_batch", lambda prepare: context.timed(prepare, f"[Module]{_title(prepare)}.prepare_batch")
        )
        self.patcher.set_own(
            engine, _PROCESS, self.patcher.observed(process, self._before_process, self._after_process)
        )

    def counters(self) -> tuple[int, int] | None:
        state = self.engine.state
        return None if self._is_nested else (max(0, state.epoch - 1), max(0, state.iteration - 1))

    def fetch_row(self, loader: Any) -> str:
        return self._fetch_row

    def before_event(self, event: Any) -> "_StandIn | None":
        """Take note of an event. Return what is to fire it in the engine's place, if anything."""
        engine = self.engine
        name = _name_of(event)
        self._stop_fetch()
        self._fired.add(event)
        if name in self._moments and type(event) is self._events:
            self.context.emit(HookCall(self._moments[name]))
        if self._is_whole and (name in _STOPS or engine.should_terminate or engine.should_terminate_single_epoch):
            self._is_whole = False
            self.cut_short()
        return self._stand_in if name == _FETCH_STARTS or getattr(engine, _HANDLERS).get(event) else None

    def _start_fetch(self, *_: object) -> None:
        self._fetching = self.context.spans.start_fetch(f"{self._fetch_row}_next")

    def _stop_fetch(self) -> None:
        fetching = self._fetching
        self._fetching = None
        if fetching is not None:
            self.context.spans.stop_fetch(fetching)

    def _before_process(self, *_: object) -> int | None:
        if self.is_over:
            return None
        self._stop_fetch()
        self.context.position.ask_trainer()
        self.context.spans.start(self._process_row)
        self.in_hook = True
        return self.context.position.backward_passes

    def _after_process(self, backward_passes: int, *_: object) -> None:
        self.in_hook = False
        self.context.spans.stop(self._process_row)
        self._role.trains |= self.context.position.backward_passes > backward_passes

    def _timed_handlers(self, event: Any) -> Iterator[tuple[Any, ...]]:
        for handler, *arguments in getattr(self.engine, _HANDLERS)[event]:
            key = id(handler), event
            if key not in self._handlers:
                timed = self._safely_timed(handler, event)
                self._handlers[key] = handler, handler if timed is None else timed
            yield self._handlers[key][1], *arguments

    def _timed(self, handler: Any, event: Any) -> Any:
        def timed(function: Any) -> Any:
            title = _title(function)
            row = f"{title}.{_name_of(event)}"
            nth = self._titles[row] = self._titles.get(row, 0) + 1
            if nth > 1:
                row = f"{title}#{nth}.{_name_of(event)}"
            host = function.__self__ if type(function) is MethodType else None
            if defining_class(type(host), "compute") and self.is_new(host):
                self.wrap("Metric", host, "compute")
            return self.context.timed(function, f"[Callback]{row}")

        self._ran.add((_identity_of(handler), event))
        # Only the calls that an event's filter lets through are the handler's.
        filtered = _with_cell(handler, "handler", timed) if "_parent" in attributes_of(handler) else handler
        return timed(handler) if filtered is handler else filtered

    def finish(self, *, succeeded: bool) -> None:
        self._stop_fetch()
        occasions = {_name_of(event) for event in self._fired}
        if self._is_whole:
            occasions.add(_WHOLE_RUN)
        self.emit_end(succeeded=succeeded, defined=self._defined(), occasions=occasions)

    def _defined(self) -> Iterator[Defined]:
        for event, handlers in list(getattr(self.engine, _HANDLERS).items()):
            name = _name_of(event)
            is_custom = type(event) is not self._events
            if is_custom or name in IGNITE:
                for handler, *_ in handlers:
                    if not (place := defined_at(handler)):
                        continue
                    title = f"{_title(handler)}, a handler of {name},"
                    calls = int((_identity_of(handler), event) in self._ran)
                    if event in self._fired:
                        yield Defined(title, place, calls, name, "it was attached after the event")
                    else:
                        yield Defined(title, place, calls, _WHOLE_RUN, "nothing fired that", may_be_meant=is_custom)


class _StandIn:
    """Takes the engine's place while it fires an event, so that its own list of handlers is never changed."""

    def __init__(self, engine: Any, handlers: Callable[[Any], Any], start_fetch: Callable[[], None]) -> None:
        vars(self).update({"engine": engine, _HANDLERS: _Table(handlers), "start_fetch": start_fetch})

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["engine"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(vars(self)["engine"], name, value)


@dataclass
class _Table:
    look_up: Callable[[Any], Any]

    def __getitem__(self, event: Any) -> Any:
        return self.look_up(event)


def _name_of(event: Any) -> str:
    name = event if type(event) is str else peek(event, "_name_")
    return name if type(name) is str else class_name(event)


def _identity_of(handler: Any) -> int:
    while "__wrapped__" in attributes_of(handler):
        handler = attributes_of(handler)["__wrapped__"]
    return id(handler)


def _title(function: Any) -> str:
    while type(function) is partial or (type(function) is FunctionType and "__wrapped__" in vars(function)):
        function = function.func if type(function) is partial else vars(function)["__wrapped__"]
    inner = unwrapped(function)
    name = inner.__name__ if type(inner) is FunctionType else class_name(inner)
    if type(function) is MethodType:
        return f"{class_name(function.__self__)}.{name}"
    return f"<lambda at {os.path.basename(defined_at(function))}>" if name == "<lambda>" else name


def _with_cell(function: Any, name: str, change: Callable[[Any], Any]) -> Any:
    """Return a copy of one of Ignite's closures, with one variable changed. Anything else is returned as it is."""
    if type(function) is not FunctionType or name not in function.__code__.co_freevars:
        return function
    if not function.__globals__.get("__name__", "").startswith("ignite."):
        return function
    variables = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    cells = tuple(CellType(change(cell.cell_contents)) if variable == name else cell for variable, cell in variables)
    return FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
