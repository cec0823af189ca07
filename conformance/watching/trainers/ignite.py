"""Ignite's engines. An engine does not say whether it trains, so its rows are named by what it turns out to do."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from types import CellType, FunctionType
from typing import Any

from conformance.trace import Kind
from conformance.watching.loaders import fetch_row
from conformance.watching.session import defined_at
from conformance.watching.trainers.hooks import HookedCall, Order, Parts, patch_entry_point
from spec.profiling.patches import looking_like

_HANDLERS, _PROCESS, _FIRE = "_event_handlers", "_process_function", "_fire_event"
_EVENTS = {
    "STARTED": "on_train_start",
    "EPOCH_STARTED": "on_train_epoch_start",
    "ITERATION_STARTED": "on_train_batch_start",
    "ITERATION_COMPLETED": "on_train_batch_end",
    "EPOCH_COMPLETED": "on_train_epoch_end",
    "COMPLETED": "on_train_end",
}
_STOPS = ("TERMINATE", "TERMINATE_SINGLE_EPOCH", "INTERRUPT", "EXCEPTION_RAISED")
_MOST_ENGINES = 16


def attach(parts: Parts, module: Any) -> None:
    session, original = parts.session, getattr(module.Engine, _FIRE)
    trains: dict[int, bool] = {}
    """By the id of the process function's code, so that an engine that is made anew for each epoch keeps its rows."""

    def begin(arguments: dict[str, Any]) -> _Run:
        session.trainer = "ignite", sys.modules["ignite"].__version__
        session.recorder.phases |= {"process": "forward", "prepare_batch": "transfer"}
        engine = arguments["self"]
        process = getattr(engine, _PROCESS)
        key = id(getattr(process, "__code__", type(process)))
        if key not in trains and len(trains) >= _MOST_ENGINES:
            key = 0
        trains.setdefault(key, False)
        return _Run(parts, engine, module.Events, trains, key)

    def before_event(args: Any, _: Any) -> Any:
        run = session.entry
        return run.before_event(args[1]) if isinstance(run, _Run) and run.engine is args[0] else None

    announce = session.ask(before_event)

    def fire(engine: Any, event_name: Any, *args: Any, **kwargs: Any) -> Any:
        stand_in = announce(engine, event_name)
        result = original(stand_in or engine, event_name, *args, **kwargs)
        if stand_in is not None and getattr(event_name, "name", "") == "GET_BATCH_STARTED":
            stand_in.start_fetch()
        return result

    patch_entry_point(parts, module.Engine, "run", begin)
    session.patches.set(module.Engine, _FIRE, looking_like(original, fire))


class _Run(HookedCall):
    def __init__(self, parts: Parts, engine: Any, events: Any, trains: dict[int, bool], key: int) -> None:
        number = list(trains).index(key)
        super().__init__(parts, f"[Trainer].run_{number}")
        self.engine, self._events, self._trains, self._key = engine, events, trains, key
        self._fetch_row = f"[Loop].engine_{number}"
        self._is_nested = self.session.entry is not None
        self._order = Order(self.session, "fit", [f"callback.{each}" for each in _EVENTS.values()])
        self._order.is_judged = not engine.state.iteration or engine.state.epoch == engine.state.max_epochs
        self._handlers: dict[tuple[int, Any], tuple[Any, Any]] = {}
        self._ran: set[tuple[int, Any]] = set()
        """Handlers without their wrappers, which Ignite's own profiler adds and removes during a run."""
        self._rows: dict[str, int] = {}
        self._fired: set[Any] = set()
        self._fetch: Any = None
        self._stand_in = _StandIn(engine, self._timed_handlers, self.session.notice(self._start_fetch))
        self._safely_timed = self.session.ask(lambda args, _: self._timed(*args))
        names = self.session.names
        names[self.row] = lambda: "[Trainer].fit" if trains[key] else "[Trainer].validate"
        for ending in ("iter", "next"):
            names[f"{self._fetch_row}_{ending}"] = lambda end=ending: (
                f"{fetch_row('train' if trains[key] else 'val')}_{end}"
            )  # type: ignore[misc]
        process = getattr(engine, _PROCESS)
        self._process_row = f"[Module]{_title(process)}.process"
        timed = _with_cell(
            process, "prepare_batch", lambda each: self.session.timed(each, f"[Module]{_title(each)}.prepare_batch")
        )
        self.patches.set(engine, _PROCESS, self.session.observe(timed, self._before_process, self._after_process))

    def position(self) -> tuple[int, int] | None:
        state = self.engine.state
        return (
            (self.session.epoch, self.session.step)
            if self._is_nested
            else (max(0, state.epoch - 1), max(0, state.iteration - 1))
        )

    def fetch_row(self, loader: Any) -> str:
        return self._fetch_row

    def before_event(self, event: Any) -> Any:
        self._stop_fetch()
        name = getattr(event, "name", event)
        self._fired.add(event)
        if name in _EVENTS and type(event) is self._events:
            self._order.see(f"callback.{_EVENTS[name]}", name)
        if name in _STOPS or self.engine.should_terminate or self.engine.should_terminate_single_epoch:
            self._order.is_judged = False
        return self._stand_in if name == "GET_BATCH_STARTED" or getattr(self.engine, _HANDLERS).get(event) else None

    def _start_fetch(self) -> None:
        self._fetch = self.loaders.start_fetch(f"{self._fetch_row}_next")

    def _stop_fetch(self) -> None:
        if self._fetch is not None:
            fetch, self._fetch = self._fetch, None
            self.loaders.stop_fetch(fetch)

    def _before_process(self, *_: object) -> int:
        self._stop_fetch()
        self.session.catch_up()
        self.session.start(self._process_row)
        self.in_hook = True
        return self.session.backward_passes + 1

    def _after_process(self, token: int, *_: object) -> None:
        self.in_hook = False
        self.session.stop(self._process_row)
        self._trains[self._key] |= self.session.backward_passes >= token

    def _timed_handlers(self, event: Any) -> Iterator[tuple[Any, ...]]:
        for handler, *arguments in getattr(self.engine, _HANDLERS)[event]:
            if (id(handler), event) not in self._handlers:
                self._handlers[id(handler), event] = handler, self._safely_timed(handler, event) or handler
            yield self._handlers[id(handler), event][1], *arguments

    def _timed(self, handler: Any, event: Any) -> Any:
        def timed(function: Any) -> Any:
            title = f"{_title(function)}{{}}.{getattr(event, 'name', event)}"
            nth = self._rows[title] = self._rows.get(title, 0) + 1
            host = getattr(function, "__self__", None)
            if hasattr(host, "compute") and self.is_new(host):
                self.wrap("Metric", host, "compute")
            return self.session.timed(function, "[Callback]" + title.replace("{}", f"#{nth}" * (nth > 1)))

        self._ran.add((id(inspect.unwrap(handler)), event))
        # Only the calls that an event's filter lets through are the handler's.
        filtered = _with_cell(handler, "handler", timed) if hasattr(handler, "_parent") else handler
        return timed(handler) if filtered is handler else filtered

    def finish(self, *, succeeded: bool) -> None:
        self._stop_fetch()
        self._order.settle(self.called_at, succeeded=succeeded)
        for event, handlers in list(getattr(self.engine, _HANDLERS).items()):
            name, is_custom = getattr(event, "name", event), type(event) is not self._events
            for handler, *_ in handlers:
                if (place := defined_at(handler)) and (is_custom or name in _EVENTS):
                    self.session.emit(
                        Kind.HOOK_DEFINED,
                        f"{_title(handler)}, a handler of {name},",
                        calls=(id(inspect.unwrap(handler)), event) in self._ran,
                        came=succeeded and (self._order.is_judged or event in self._fired),
                        why=", as it was attached after the event"
                        if event in self._fired
                        else ", as nothing fired that",
                        may_be_meant=is_custom and event not in self._fired,
                        when=self.session.when(place),
                    )


class _StandIn:
    """Takes the engine's place while it fires an event, so that its own list of handlers is never changed."""

    def __init__(self, engine: Any, handlers: Callable[[Any], Any], start_fetch: Callable[[], None]) -> None:
        table = type("Handlers", (), {"__getitem__": staticmethod(handlers)})()
        vars(self).update({"engine": engine, _HANDLERS: table, "start_fetch": start_fetch})

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["engine"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(vars(self)["engine"], name, value)


def _title(function: Any) -> str:
    function = inspect.unwrap(getattr(function, "func", function))
    if inspect.ismethod(function):
        return f"{type(function.__self__).__name__}.{function.__name__}"
    name = getattr(function, "__name__", type(function).__name__)
    return f"<lambda at {os.path.basename(defined_at(function))}>" if name == "<lambda>" else name


def _with_cell(function: Any, name: str, change: Callable[[Any], Any]) -> Any:
    """A copy of one of Ignite's closures, with one variable changed. Anything else is returned as it is."""
    if not isinstance(function, FunctionType) or name not in function.__code__.co_freevars:
        return function
    if not function.__globals__.get("__name__", "").startswith("ignite."):
        return function
    variables = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    cells = tuple(CellType(change(cell.cell_contents)) if each == name else cell for each, cell in variables)
    return FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
