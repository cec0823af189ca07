"""Runs `torch.profiler`, with each span as a label in it."""

import inspect
import os
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.autograd.profiler_util import EventList, FunctionEventAvg

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer.profilers.simple import SimpleProfiler
from spec import Registry
from spec.files import replacing
from spec.profiling.phases import is_trainers

_OWN_WORK = "[Trainer].torch_profiler"


class PyTorchProfiler(SimpleProfiler):
    """What `Trainer(profiler="pytorch")` uses: the simple profile, and torch's operators under the hooks' names.

    Args:
        fetches: Torch keeps every operator call, so it records each entry point only up to this many fetches.
            With a `schedule`, that decides instead, and takes one step at each fetch.
        export_to_chrome: Write torch's latest recording to `<stage>-<filename>.pt.trace.json`. An `on_trace_ready`
            takes the place of this.
        row_limit: How many operators the summary lists.
        sort_by_key: A column of torch's table. By default, self time on the device that is in use.
        table_kwargs: More arguments for that table, such as `max_name_column_width`.
        group_by_input_shapes: Give an operator a row for each shape of its inputs.
        record_module_names: Put a label `[Layer]<class>` around each layer's `forward`.
        emit_nvtx: Only `False` is supported.
        profiler_kwargs: For `torch.profiler.profile`, such as `record_shapes`, `profile_memory` or `schedule`.
    """

    function_events: Any = None
    """Torch's events of the latest recording."""
    _table_kwargs: dict[str, Any] | None = None
    _labels_layers = False
    _layer_hooks: ExitStack | None = None

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        filename: str | None = None,
        *,
        fetches: int = 20,
        export_to_chrome: bool = True,
        row_limit: int = 20,
        sort_by_key: str | None = None,
        table_kwargs: dict[str, Any] | None = None,
        group_by_input_shapes: bool = False,
        record_module_names: bool = False,
        emit_nvtx: bool = False,
        **profiler_kwargs: Any,
    ) -> None:
        super().__init__(dirpath, filename)
        if type(fetches) is not int or fetches < 1:
            raise MisconfigurationException(f"`fetches={fetches!r:.100}` is not valid. Use a whole number from 1 up.")
        if emit_nvtx:
            raise MisconfigurationException(
                "`PyTorchProfiler(emit_nvtx=True)` is not supported. Call `fit` inside "
                "`torch.autograd.profiler.emit_nvtx()` instead."
            )
        _check_options(sort_by_key, profiler_kwargs)
        _check_table_options(table_kwargs or {})
        profiler_kwargs["record_shapes"] = profiler_kwargs.get("record_shapes", False) or group_by_input_shapes
        self._table_kwargs = table_kwargs
        self._labels_layers = record_module_names
        self._fetches = fetches
        self._export_to_chrome = export_to_chrome
        self._row_limit = row_limit
        self._sort_by_key = sort_by_key
        self._on_trace_ready: Callable[[Any], Any] | None = profiler_kwargs.pop("on_trace_ready", None)
        self._options = profiler_kwargs
        self._session: torch.profiler.profile | None = None
        self._labels: list[tuple[str, Any]] = []
        self._fetched = 0
        self._table = ""

    @property
    def profiler(self) -> torch.profiler.profile | None:
        """Torch's own, while it records."""
        return self._session

    def start(self, action_name: str) -> None:
        if self._stage is None and not is_trainers(action_name):  # It is used without a trainer, until `describe`.
            self._begin_session()
        if self._is_labelling() and is_trainers(action_name) and action_name.endswith("_next"):
            self._before_fetch()
        super().start(action_name)
        if self._is_labelling():
            self._open_label(action_name)

    def stop(self, action_name: str) -> None:
        if self._is_labelling():
            self._close_label(action_name)
        super().stop(action_name)

    def describe(self) -> None:
        if self._stage is None:
            self._end_session()
        super().describe()

    def summary(self) -> str:
        return f"{super().summary()}\n\n{self._table}".strip()

    def _is_labelling(self) -> bool:
        return self._session is not None and threading.get_ident() == self._recorder.thread

    def _open_label(self, name: str) -> None:
        self._labels.append((name, torch.profiler.record_function(name).__enter__()))

    def _close_label(self, name: str) -> None:
        for depth in reversed(range(len(self._labels))):
            if self._labels[depth][0] == name:
                self._labels.pop(depth)[1].__exit__(None, None, None)
                break

    def _before_layer(self, layer: torch.nn.Module, inputs: Any) -> None:
        if not torch.compiler.is_compiling() and self._is_labelling():
            self._open_label(f"[Layer]{type(layer).__name__}")

    def _after_layer(self, layer: torch.nn.Module, inputs: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and self._is_labelling():
            self._close_label(f"[Layer]{type(layer).__name__}")

    def _close_labels(self) -> list[str]:
        """A label must not outlive the recording in which it was opened."""
        names = [name for name, _ in self._labels]
        while self._labels:
            self._labels.pop()[1].__exit__(None, None, None)
        return names

    def _before_fetch(self) -> None:
        assert self._session is not None
        self._fetched += 1
        if self._options.get("schedule") is None:
            if self._fetched > self._fetches:
                self._as_own_work(self._end_session)
        elif self._fetched > 1:
            names = self._close_labels()
            self._as_own_work(self._session.step)
            for name in names:
                self._open_label(name)

    def _as_own_work(self, work: Callable[[], None]) -> None:
        """Torch takes seconds over a recording, and the profile should say so."""
        super().start(_OWN_WORK)
        try:
            work()
        finally:
            super().stop(_OWN_WORK)

    def _begin_session(self) -> None:
        if self._session is not None:
            return
        self._fetched, self._table = 0, ""
        session = torch.profiler.profile(on_trace_ready=self._collect, **self._options)
        self._as_own_work(session.start)
        self._session = session
        if self._labels_layers:
            modules = torch.nn.modules.module
            self._layer_hooks = ExitStack()
            self._layer_hooks.enter_context(modules.register_module_forward_pre_hook(self._before_layer))
            self._layer_hooks.enter_context(modules.register_module_forward_hook(self._after_layer, always_call=True))

    def _end_session(self) -> None:
        self._close_labels()
        if self._layer_hooks is not None:
            self._layer_hooks.close()
        session, self._session = self._session, None
        if session is not None:
            session.stop()

    def _collect(self, session: torch.profiler.profile) -> None:
        if self._on_trace_ready is not None:
            self._on_trace_ready(session)
        elif self._export_to_chrome:
            try:
                with replacing(self._file(".pt.trace.json")) as partial:
                    session.export_chrome_trace(str(partial))
            except OSError as error:
                warnings.warn(f"Torch's trace cannot be written: {error}", stacklevel=1)
        sort_by = self._sort_by_key or f"self_{'device' if self._recorder.timed_on == 'cuda' else 'cpu'}_time_total"
        averages = session.key_averages(group_by_input_shape=bool(self._options.get("record_shapes")))
        self._table = averages.table(sort_by=sort_by, row_limit=self._row_limit, **self._table_kwargs or {})
        self.function_events = session.events()

    def begin_entry_point(self, stage: str, default_folder: str, device: torch.device, registry: Registry) -> None:
        super().begin_entry_point(stage, default_folder, device, registry)
        self._begin_session()

    def end_entry_point(self, stage: str, default_folder: str) -> None:
        try:
            if self._session is not None:
                self._as_own_work(self._end_session)
        except RuntimeError as error:  # After a device's failure, which is the error to raise.
            warnings.warn(f"Torch's profiler could not finish: {error}", stacklevel=1)
        super().end_entry_point(stage, default_folder)

    def __getstate__(self) -> dict[str, Any]:
        of_a_recording = dict.fromkeys(("_session", "_on_trace_ready", "_layer_hooks", "function_events"))
        return super().__getstate__() | of_a_recording | {"_labels": [], "_options": {}}


def _check_table_options(options: dict[str, Any]) -> None:
    known = inspect.signature(EventList.table).parameters.keys() - {"self", "sort_by", "row_limit"}
    if unknown := sorted(options.keys() - known):
        raise MisconfigurationException(f"`table_kwargs` cannot have `{unknown[0]}`. Use some of {sorted(known)}.")


def _check_options(sort_by_key: str | None, options: dict[str, Any]) -> None:
    """Torch would refuse these only once the run is under way, or over."""
    known = inspect.signature(torch.profiler.profile).parameters
    if unknown := sorted(options.keys() - known.keys()):
        raise MisconfigurationException(
            f"Neither `PyTorchProfiler` nor `torch.profiler.profile` has an argument `{unknown[0]}`. Leave it out."
        )
    if sort_by_key is not None and not hasattr(FunctionEventAvg(), sort_by_key.replace("cuda", "device")):
        raise MisconfigurationException(
            f'`sort_by_key={sort_by_key!r}` is not a column of torch\'s table. Use one such as "cpu_time_total".'
        )
