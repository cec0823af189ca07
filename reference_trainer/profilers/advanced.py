"""Runs Python's `cProfile`, with a table of functions for each span name."""

import cProfile
import io
import os
import pstats
import re
import threading
import warnings
from typing import Any

from reference_trainer.profilers.profiler import Profiler
from spec.files import replacing


class AdvancedProfiler(Profiler):
    """What `Trainer(profiler="advanced")` uses. A function call counts for the innermost span that is open.

    Each entry point starts afresh, and only the thread that runs it is followed.

    Args:
        line_count_restriction: How many functions each table lists, or as a `float` which share of them.
        dump_stats: Also write `<stage>-<filename>-<span>.prof` for each span name, for `pstats` and its viewers.
    """

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        filename: str | None = None,
        line_count_restriction: int | float = 1.0,
        dump_stats: bool = False,
    ) -> None:
        super().__init__(dirpath, filename)
        self.line_count_restriction = line_count_restriction
        self.dump_stats = dump_stats
        self.profiled_actions: dict[str, cProfile.Profile] = {}
        self._open: list[str] = []
        self._thread: int | None = None

    def start(self, action_name: str) -> None:
        if not self._open:
            self._thread = threading.get_ident()
        if self._thread == threading.get_ident():
            self._pause()
            self._open.append(action_name)
            if action_name not in self.profiled_actions:
                self.profiled_actions[action_name] = cProfile.Profile()
            self._go_on()

    def stop(self, action_name: str) -> None:
        if self._thread not in (None, threading.get_ident()):
            return
        if action_name not in self._open:
            raise ValueError(f"The span {action_name!r} cannot be stopped, since it has not been started.")
        self._pause()
        del self._open[max(depth for depth, name in enumerate(self._open) if name == action_name)]
        self._go_on()

    def _pause(self) -> None:
        if self._open:
            self.profiled_actions[self._open[-1]].disable()

    def _go_on(self) -> None:
        if self._open:
            self.profiled_actions[self._open[-1]].enable()

    def summary(self) -> str:
        self._pause()
        text = io.StringIO()
        for name, profile in self.profiled_actions.items():
            text.write(f"Functions called in {name}\n")
            table = pstats.Stats(profile, stream=text).strip_dirs().sort_stats("cumulative")
            table.print_stats(self.line_count_restriction)
        self._go_on()
        return text.getvalue().rstrip()

    def describe(self) -> None:
        if self.dump_stats:
            try:
                self._dump()
            except OSError as error:  # Raising would hide the error of a failed run, or fail one that has finished.
                warnings.warn(f"The `.prof` files cannot be written: {error}", stacklevel=2)
        super().describe()

    def _dump(self) -> None:
        taken: set[str] = set()
        for name, profile in self.profiled_actions.items():
            span = re.sub(r"[^\w.\[\]#-]+", "_", name)[:150]
            if span.lower() in taken:
                span = f"{span}-{len(taken)}"
            taken.add(span.lower())
            parts = (self._stage, self.filename, self._rank, span)
            stem = "-".join(str(part) for part in parts if part is not None)
            with replacing(self._local_folder() / f"{stem}.prof") as partial:
                profile.dump_stats(partial)

    def teardown(self, stage: str | None) -> None:
        self._pause()
        self.profiled_actions = {name: cProfile.Profile() for name in self._open}
        self._go_on()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "profiled_actions": {}, "_open": []}
