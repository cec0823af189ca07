"""The profiler that accounts for a whole run, in constant memory."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any, cast

import torch

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer.profilers.profiler import Profiler, _Call
from spec import Registry
from spec.files import write_text
from spec.profiling import loaders
from spec.profiling.metrics import time_metrics
from spec.profiling.patches import Patches
from spec.profiling.phases import added_phases, is_trainers
from spec.profiling.profile import Profile
from spec.profiling.recorder import Recorder
from spec.profiling.rows import Row, RowPath
from spec.profiling.sampler import STALL_SECONDS
from spec.profiling.text import count, duration, print_anywhere

_EVALUATING_FROM = {"on_validation_start": True, "on_validation_end": False}
_LIGHTNINGS_SPANS = {
    "span run_training_epoch": "trainer",
    "span run_training_batch": "trainer",
    "span optimizer_step": "optimizer",
    "span save_checkpoint": "checkpoints",
}


@cache
def _finish_importing_torch() -> None:
    """Torch's first optimizer imports its compiler. Those seconds would head every short profile, as the user's."""
    torch.optim.SGD([torch.zeros(1, device="cpu")], lr=1)


class SimpleProfiler(Profiler):
    """What `Trainer(profiler="simple")` uses. Its figures add up over all the calls on a trainer.

    Args:
        filename: Write `<stage>-<filename>` with `.txt` for the summary, `.json` for the profile and, with a
            `trace_window`, `.trace.json` for the trace.
        extended: With `False`, the summary is only each span's calls and total time.
        trace_window: Keep this many of the latest spans, one by one, for `export_chrome_trace`.
        cuda_events: On CUDA, give queued work to the span that launched it. With `False`, only the host is timed.
        stall_seconds: Once one fetch or hook has run for this long, print its name and its stack.
    """

    extended = True
    _running: ExitStack | None = None
    """Undoes what the running entry point has set up."""
    _depth = _earlier_error = 0
    _foreign_span: str | None = None
    """The entry point's span under Lightning's trainer, which opens none."""

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        filename: str | None = None,
        extended: bool = True,
        *,
        trace_window: int = 0,
        cuda_events: bool = True,
        stall_seconds: float = STALL_SECONDS,
    ) -> None:
        super().__init__(dirpath, filename)
        self.extended = extended
        if type(trace_window) is not int or trace_window < 0:
            raise MisconfigurationException(
                f"`trace_window={trace_window!r:.100}` is not valid. Use a number of spans, such as 100_000."
            )
        if not isinstance(stall_seconds, int | float) or not stall_seconds > 0:
            raise MisconfigurationException(
                f"`stall_seconds={stall_seconds!r:.100}` is not valid. Use a number above 0."
            )
        _finish_importing_torch()
        self.rank_profiles: list[Profile] = []
        """Among several ranks: each one's profile, as of the latest entry point that succeeded."""
        self._recorder = Recorder(perf_counter, trace_window, stall_seconds)
        self._cuda_events = cuda_events

    def start(self, action_name: str) -> None:
        if not isinstance(action_name, str):
            raise TypeError(f"A span's name must be a string, not {action_name!r:.100}.")
        if "on_validation_" in action_name and (evaluating := _switch_at(action_name)) is not None:
            self._recorder.set_evaluating(evaluating)
        self._recorder.start(action_name)

    def stop(self, action_name: str) -> None:
        self._recorder.stop(action_name)
        if self._foreign_span and self._is_failing() and len(self._recorder.open_spans()) == 1:
            self._close_foreign_span()

    def _is_failing(self) -> bool:
        """Lightning tells a profiler nothing of a failure, but its spans close while the exception passes."""
        error = sys.exception()
        return error is not None and id(error) != self._earlier_error and not isinstance(error, StopIteration)

    def timed(self, action_name: str, function: _Call) -> _Call:
        # A user's function may outlast the choice of clock.
        if self._needs_start_and_stop() or not is_trainers(action_name):
            return super().timed(action_name, function)
        return cast(_Call, self._switching(action_name, self._recorder.timed(action_name, function)))

    def snapshot(self) -> Profile:
        """The figures so far. On CUDA, it waits for the device."""
        return self._recorder.snapshot()

    def rows(self) -> list[Row]:
        """One row for each span name, the largest self time first."""
        return self.snapshot().rows()

    def summary(self) -> str:
        if self.extended:
            return self.snapshot().summary()
        rows = sorted(self.rows(), key=lambda row: -row.total_time)
        return "\n".join(f"{duration(row.total_time):>9} {count(row.calls):>7} calls  {row.name}" for row in rows)

    @property
    def recorded_durations(self) -> dict[str, list[float]]:
        """The latest 1,000 durations of each span name, in seconds."""
        return self._recorder.recent_durations()

    @property
    def current_actions(self) -> dict[str, float]:
        """The open spans, with the `time.perf_counter` at which each started."""
        return self._recorder.open_spans()

    def export_json(self, path: str | os.PathLike[str]) -> None:
        """Save the figures so far, for `Profile.load`."""
        self.snapshot().save(path)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Save the latest `trace_window` spans as a timeline that Perfetto and `chrome://tracing` open."""
        if self._recorder.trace is None:
            raise MisconfigurationException(
                "This profiler kept no trace. Run with `SimpleProfiler(trace_window=100_000)` to keep that many spans."
            )
        self._recorder.now()
        self._recorder.trace.write(Path(path).expanduser())

    def timed_together(self, rows: Sequence[RowPath], working: RowPath, function: _Call) -> _Call | None:
        if self._needs_each_span():
            return None
        timed = self._recorder.timed_together(rows, working, function)
        return cast(_Call, self._switching(rows[0][0], timed) if rows else timed)

    def counter(self, rows: Sequence[RowPath]) -> Callable[..., None] | None:
        if self._needs_each_span():
            return None
        return self._switching(rows[0][0], self._recorder.counter(rows))

    def _needs_each_span(self) -> bool:
        return self._needs_start_and_stop() or type(self).timed is not SimpleProfiler.timed

    def _switching(self, row: str, function: Callable[..., Any]) -> Callable[..., Any]:
        if (evaluating := _switch_at(row)) is None:
            return function

        def call(*args: Any, **kwargs: Any) -> Any:
            self._recorder.set_evaluating(evaluating)
            return function(*args, **kwargs)

        return call

    def _needs_start_and_stop(self) -> bool:
        """Whether anything but the tree has to hear of each span, such as a subclass."""
        methods = (getattr(self.start, "__func__", None), getattr(self.stop, "__func__", None))
        return methods != _OWN_METHODS or self._recorder.trace is not None or self._recorder.cuda is not None

    def begin_entry_point(self, stage: str, default_folder: str, device: torch.device, registry: Registry) -> None:
        self._recorder.phases |= added_phases(registry)
        if device.type == "cuda" and self._cuda_events:
            stream = torch.cuda.current_stream(device)
            self._recorder.enter_cuda(torch.cuda.Event, stream, torch.cuda.is_current_stream_capturing)
        self._look_further()
        super().begin_entry_point(stage, default_folder, device, registry)

    def end_entry_point(self, stage: str, default_folder: str) -> None:
        self._stop_looking()
        self._recorder.leave_cuda()
        super().end_entry_point(stage, default_folder)

    def setup(self, stage: str, local_rank: int | None = None, log_dir: str | None = None) -> None:
        """Lightning's trainer calls only this, `describe` and the spans, so they stand in for the two methods above."""
        self._close_foreign_span()
        if not self._depth:
            self._stage, self._default_folder = getattr(stage, "value", stage), log_dir or "."
            self._rank = local_rank if local_rank is None else int(os.environ.get("RANK", local_rank))
            self._recorder.phases |= _LIGHTNINGS_SPANS
            self._foreign_span, self._earlier_error = f"[Trainer].{self._stage}", id(sys.exception())
            self._recorder.start(self._foreign_span)
            self._look_further()

    def describe(self) -> None:
        self._close_foreign_span()
        super().describe()

    def _close_foreign_span(self) -> None:
        if self._foreign_span is not None:
            self._recorder.stop(self._foreign_span)
            self._foreign_span = None
            self._stop_looking()

    def _look_further(self) -> None:
        """Time what no hook covers: metrics, loaders' workers and stalls."""
        self._depth += 1
        if self._depth == 1:
            self._running, patches = ExitStack(), Patches()
            time_metrics(patches, self.profile)
            loaders.subscribe(self._measure_workers)
            self._recorder.sampler.start()
            self._running.callback(patches.undo)
            self._running.callback(loaders.unsubscribe, self._measure_workers)
            self._running.callback(self._recorder.sampler.stop)

    def _stop_looking(self) -> None:
        self._depth = max(0, self._depth - 1)
        if not self._depth and self._running is not None:
            self._running.close()

    def _measure_workers(self, iterator: Any, loader: Any, meter: Callable[[], loaders.Meter]) -> None:
        if loader.num_workers:
            self._recorder.listen_to(meter())

    def _write_files(self) -> None:
        super()._write_files()
        self.export_json(self._file(".json"))
        if self._recorder.trace is not None:
            self.export_chrome_trace(self._file(".trace.json"))

    def describe_ranks(self, profiles: list[Profile]) -> None:
        self.rank_profiles = profiles
        if not self._rank:
            view = Profile.across_ranks(profiles)
            if not self._written(lambda: write_text(self._file("-ranks.txt", per_rank=False), view + "\n")):
                print_anywhere("\n" + view)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_running": None, "_depth": 0, "_foreign_span": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_recorder" not in state:  # Release 0.1.0 kept these parts on the profiler.
            self._recorder = Recorder(perf_counter)
            self._recorder.tree, self._recorder.trace = state["_tree"], state["_trace"]
            self._recorder.continue_from(self._recorder.tree.latest_moment())


def _switch_at(row: str) -> bool | None:
    """Whether evaluation begins or ends with this span. `None` for neither."""
    evaluating = _EVALUATING_FROM.get(row.rpartition(".")[2])
    if evaluating is not None and is_trainers(row):
        return evaluating
    return None


_OWN_METHODS = (SimpleProfiler.start, SimpleProfiler.stop)
