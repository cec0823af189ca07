"""The profiler that accounts for a whole run, in constant memory."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Sequence
from functools import cache
from time import perf_counter
from typing import Any, cast

import torch

from reference_trainer.errors import MisconfigurationException
from reference_trainer.profilers.call_tree import CallTree
from reference_trainer.profilers.cuda_clock import CudaClock
from reference_trainer.profilers.phases import is_trainers
from reference_trainer.profilers.profile import Profile
from reference_trainer.profilers.profiler import Profiler, RowPath, _Call, prepared, print_anywhere
from reference_trainer.profilers.rows import Row
from reference_trainer.profilers.trace import Trace

_OTHER_THREADS = threading.Lock()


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
        self._trace = Trace(trace_window) if trace_window else None
        self._tree = CallTree(self._trace)
        self._cuda_events = cuda_events
        self._cuda: CudaClock | None = None
        self._used_cuda = False
        self._thread = threading.get_ident()
        self._concurrent: dict[tuple[int, str], list[float]] = {}

    def start(self, action_name: str) -> None:
        if not isinstance(action_name, str):
            raise TypeError(f"A span's name must be a string, not {action_name!r:.100}.")
        thread = threading.get_ident()
        if self._cuda is None and self._tree.top is self._tree.root:
            self._thread = thread
        if thread != self._thread:
            self._concurrent.setdefault((thread, action_name), []).append(perf_counter())
        elif self._cuda is None:
            self._tree.start(action_name, perf_counter())
        else:
            self._cuda.start(action_name)

    def stop(self, action_name: str) -> None:
        now = perf_counter()
        if self._concurrent and (key := (threading.get_ident(), action_name)) in self._concurrent:
            with _OTHER_THREADS:
                self._tree.add_concurrent(action_name, self._concurrent[key].pop(), now)
            if not self._concurrent[key]:
                del self._concurrent[key]
        elif self._cuda is None:
            self._tree.stop(action_name, now)
        else:
            self._cuda.stop(action_name)

    def timed(self, action_name: str, function: _Call) -> _Call:
        # A user's function may be called from any thread, or outlast the choice of clock.
        if self._needs_start_and_stop() or not is_trainers(action_name):
            return super().timed(action_name, function)
        return cast(_Call, self._tree.timed(action_name, function, perf_counter))

    def snapshot(self) -> Profile:
        """The figures so far. On CUDA, it waits for the device."""
        return Profile(self._tree.rows(self._now()), clock="cuda" if self._used_cuda else "host")

    def rows(self) -> list[Row]:
        """One row for each span name, the largest self time first."""
        return self.snapshot().rows()

    def summary(self) -> str:
        return self.snapshot().summary()

    @property
    def recorded_durations(self) -> dict[str, list[float]]:
        """The latest 1,000 durations of each span name, in seconds."""
        self._now()
        return {name: list(durations) for name, durations in list(self._tree.recent.items()) if durations}

    @property
    def current_actions(self) -> dict[str, float]:
        """The open spans, with the `time.perf_counter` at which each started."""
        spans = dict(self._tree.open_spans() if self._cuda is None else self._cuda.open_spans)
        return spans | {name: start for (_, name), starts in list(self._concurrent.items()) for start in starts}

    def export_json(self, path: str | os.PathLike[str]) -> None:
        """Save the figures so far, for `Profile.load`."""
        self.snapshot().save(path)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Save the latest `trace_window` spans as a timeline that Perfetto and `chrome://tracing` open."""
        if self._trace is None:
            raise MisconfigurationException(
                "This profiler kept no trace. Run with `SimpleProfiler(trace_window=100_000)` to keep that many spans."
            )
        self._now()
        self._trace.write(prepared(path))

    def _timed_together(self, rows: Sequence[RowPath], working: RowPath, function: _Call) -> _Call | None:
        if self._needs_start_and_stop() or type(self).timed is not SimpleProfiler.timed:
            return None
        return cast(_Call, self._tree.timed_together(rows, working, function, perf_counter))

    def _needs_start_and_stop(self) -> bool:
        """Whether anything but the tree has to hear of each span, such as a subclass."""
        methods = (getattr(self.start, "__func__", None), getattr(self.stop, "__func__", None))
        return methods != _OWN_METHODS or self._trace is not None or self._cuda is not None

    def _now(self) -> float:
        """The time, once the tree holds everything up to it."""
        return perf_counter() if self._cuda is None else self._cuda.catch_up()

    def _begin(self, stage: str, default_folder: str, device: torch.device) -> None:
        if device.type == "cuda" and self._cuda_events and self._cuda is None:
            self._cuda, self._used_cuda = CudaClock(self._tree, device), True
        super()._begin(stage, default_folder, device)

    def _report(self, stage: str, default_folder: str) -> None:
        self._now()
        self._cuda = None
        super()._report(stage, default_folder)

    def _write_files(self) -> None:
        super()._write_files()
        self.export_json(self._file(".json"))
        if self._trace is not None:
            self.export_chrome_trace(self._file(".trace.json"))

    def _describe_ranks(self, profiles: list[Profile]) -> None:
        self.rank_profiles = profiles
        if self._rank:
            return
        view = Profile.across_ranks(profiles)
        if self.filename:
            try:
                self._file("-ranks.txt", per_rank=False).write_text(view + "\n", "utf-8", "backslashreplace")
                return
            except OSError as error:
                warnings.warn(f"The view across ranks cannot be written, so it is printed: {error}", stacklevel=2)
        print_anywhere("\n" + view)

    def __getstate__(self) -> dict[str, Any]:
        self._now()
        return {**vars(self), "_cuda": None}  # Modules and datasets hold profilers, and events cannot be copied.


_OWN_METHODS = (SimpleProfiler.start, SimpleProfiler.stop)
