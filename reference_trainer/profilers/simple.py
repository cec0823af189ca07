"""The profiler that accounts for a whole run, in constant memory."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any, cast

import torch

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer.profilers.profiler import Profiler, _Call, print_anywhere
from spec import Registry
from spec.files import write_text
from spec.profiling.phases import added_phases, is_trainers
from spec.profiling.profile import Profile
from spec.profiling.recorder import Recorder
from spec.profiling.rows import Row, RowPath


@cache
def _finish_importing_torch() -> None:
    """Torch's first optimizer imports its compiler. Those seconds would head every short profile, as the user's."""
    torch.optim.SGD([torch.zeros(1, device="cpu")], lr=1)


class SimpleProfiler(Profiler):
    """What `Trainer(profiler="simple")` uses. Its figures add up over all the calls on a trainer.

    Args:
        filename: Write `<stage>-<filename>` with `.txt` for the summary, `.json` for the profile and, with a
            `trace_window`, `.trace.json` for the trace.
        extended: Lightning's switch for the columns beyond the total. Only `True` is supported.
        trace_window: Keep this many of the latest spans, one by one, for `export_chrome_trace`.
        cuda_events: On CUDA, give queued work to the span that launched it. With `False`, only the host is timed.
    """

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        filename: str | None = None,
        extended: bool = True,
        *,
        trace_window: int = 0,
        cuda_events: bool = True,
    ) -> None:
        super().__init__(dirpath, filename)
        if not extended:
            raise MisconfigurationException("`SimpleProfiler(extended=False)` is not supported. Leave it out.")
        if type(trace_window) is not int or trace_window < 0:
            raise MisconfigurationException(
                f"`trace_window={trace_window!r:.100}` is not valid. Use a number of spans, such as 100_000."
            )
        _finish_importing_torch()
        self.rank_profiles: list[Profile] = []
        """Among several ranks: each one's profile, as of the latest entry point that succeeded."""
        self._recorder = Recorder(perf_counter, trace_window)
        self._cuda_events = cuda_events

    def start(self, action_name: str) -> None:
        if not isinstance(action_name, str):
            raise TypeError(f"A span's name must be a string, not {action_name!r:.100}.")
        self._recorder.start(action_name)

    def stop(self, action_name: str) -> None:
        self._recorder.stop(action_name)

    def timed(self, action_name: str, function: _Call) -> _Call:
        # A user's function may outlast the choice of clock.
        if self._needs_start_and_stop() or not is_trainers(action_name):
            return super().timed(action_name, function)
        return cast(_Call, self._recorder.timed(action_name, function))

    def snapshot(self) -> Profile:
        """The figures so far. On CUDA, it waits for the device."""
        return self._recorder.snapshot()

    def rows(self) -> list[Row]:
        """One row for each span name, the largest self time first."""
        return self.snapshot().rows()

    def summary(self) -> str:
        return self.snapshot().summary()

    @property
    def recorded_durations(self) -> dict[str, list[float]]:
        """The latest 1,000 durations of each span name, in seconds."""
        self._recorder.now()
        return {name: list(durations) for name, durations in list(self._recorder.tree.recent.items()) if durations}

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
        if self._needs_start_and_stop() or type(self).timed is not SimpleProfiler.timed:
            return None
        return cast(_Call, self._recorder.timed_together(rows, working, function))

    def _needs_start_and_stop(self) -> bool:
        """Whether anything but the tree has to hear of each span, such as a subclass."""
        methods = (getattr(self.start, "__func__", None), getattr(self.stop, "__func__", None))
        return methods != _OWN_METHODS or self._recorder.trace is not None or self._recorder.cuda is not None

    def begin_entry_point(self, stage: str, default_folder: str, device: torch.device, registry: Registry) -> None:
        self._recorder.phases |= added_phases(registry)
        if device.type == "cuda" and self._cuda_events:
            stream = torch.cuda.current_stream(device)
            self._recorder.enter_cuda(torch.cuda.Event, stream, torch.cuda.is_current_stream_capturing)
        super().begin_entry_point(stage, default_folder, device, registry)

    def end_entry_point(self, stage: str, default_folder: str) -> None:
        self._recorder.leave_cuda()
        super().end_entry_point(stage, default_folder)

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

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_recorder" not in state:  # Release 0.1.0 kept these parts on the profiler.
            self._recorder = Recorder()
            self._recorder.tree, self._recorder.trace = state["_tree"], state["_trace"]


_OWN_METHODS = (SimpleProfiler.start, SimpleProfiler.stop)
