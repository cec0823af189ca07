"""Watches a block of code in this process."""

import inspect
import os
import sys
import warnings
from collections.abc import Collection
from contextlib import suppress
from importlib import import_module
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from types import TracebackType
from typing import Any, Self

from conformance.results import Report
from conformance.watching.demands import Demands
from conformance.watching.merging import MergedRun, merge
from conformance.watching.output import Files, summary
from conformance.watching.recording.file import RecordFile
from conformance.watching.records import gather, read_records
from conformance.watching.settings import RunStopped
from conformance.watching.startup.imports import AfterImport, OwnImports
from spec.profiling.places import place, users_frame
from spec.profiling.profile import Profile
from spec.profiling.sampler import STALL_SECONDS
from spec.profiling.text import print_anywhere

_PathLike = str | os.PathLike[str] | None
_occasions = count()


class Watch:
    """What `conformance.watch` returns. Its results are there once the block has ended, with or without an error."""

    def __init__(
        self,
        files: Files,
        *,
        strict: bool,
        stall_seconds: float,
        quiet: bool,
        demands: Demands | None = None,
        record: Path | None = None,
    ) -> None:
        self._files = files
        self._record = RecordFile(record)
        self._demands = demands or Demands()
        self._strict = strict
        self._stall_seconds = stall_seconds
        self._quiet = quiet
        self._outcome: MergedRun | None = None

    @property
    def report(self) -> Report:
        return self._ended().report

    @property
    def profile(self) -> Profile:
        return self._ended().profile

    @property
    def passed(self) -> bool:
        """Whether the command would have exited with 0."""
        return self.report.exit_status(strict=self._strict) == 0

    def summary(self) -> str:
        return summary(self._ended(), strict=self._strict)

    def _ended(self) -> MergedRun:
        if self._outcome is None:
            raise RuntimeError("A watch has results only after its `with` block.")
        return self._outcome

    def __enter__(self) -> Self:
        self._files.prepare()
        self._record.prepare(vars(self._files).values())
        self._folder = TemporaryDirectory(prefix="watch-")
        self._program = _users_line()
        self._process = os.getpid()
        import_module("torch")  # Only now, since the command does without it.
        settings = self._demands.settings(
            self._stall_seconds, self._files.known_ids(), strict=self._strict, announces=not self._quiet
        )
        with OwnImports():
            watcher = import_module(f"{__package__}.process").Watcher
            self._watcher: Any = watcher(self._folder.name, self._record.added_to(settings), is_block=True)
            self._watcher.start()
        self._finder = AfterImport(self._watcher.attach)
        self._finder.expect(self._watcher.libraries)
        sys.meta_path.insert(0, self._finder)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> bool:
        was_stopped = isinstance(error, RunStopped)
        succeeded = error is None or (isinstance(error, SystemExit) and not error.code)
        with suppress(ValueError):  # The block may have replaced the list.
            sys.meta_path.remove(self._finder)
        self._watcher.close(succeeded=succeeded)
        del self._watcher, self._finder
        if os.getpid() != self._process:
            return False
        failure = None if succeeded else f"The block ended with {type(error).__name__}."
        with self._folder as folder:
            gathered = gather(read_records(Path(folder)), next(_occasions), succeeded=succeeded)
            self._outcome = merge(gathered, failure, program=self._program, required=self._demands.required())
            for problem in self._record.write(Path(folder), self._outcome.report):
                warnings.warn(problem, stacklevel=2)
        if gathered.is_reporter:
            self._outcome, unwritten = self._files.write(self._outcome, strict=self._strict)
            for problem in unwritten:
                warnings.warn(problem, stacklevel=2)
            if not self._quiet:
                print_anywhere(self.summary())
        return was_stopped


def _users_line() -> str:
    frame = users_frame(inspect.currentframe())
    return "a block" if frame is None else place(frame.f_code.co_filename, frame.f_lineno)


def watch(
    *,
    json: _PathLike = None,
    html: _PathLike = None,
    junitxml: _PathLike = None,
    profile: _PathLike = None,
    record: _PathLike = None,
    known_failures: _PathLike = None,
    strict: bool = False,
    require: str | Collection[str] = (),
    fail_fast: bool = False,
    max_updates: int | None = None,
    stall_seconds: float = STALL_SECONDS,
    quiet: bool = False,
) -> Watch:
    """Judge and profile the training in a `with` block, as `hook-conformance watch` does for a script.

    The arguments are that command's options. It prints its summary unless `quiet`, and a finding raises nothing: in a
    test, assert `passed`. `fail_fast` and `max_updates` end the block, and the program goes on after it.
    """
    if not stall_seconds > 0:
        raise ValueError(f"`stall_seconds={stall_seconds!r}` is not valid. Use a number above 0.")
    paths = [None if path is None else Path(path) for path in (json, html, junitxml, profile, known_failures)]
    return Watch(
        Files(*paths),
        strict=strict,
        stall_seconds=stall_seconds,
        quiet=quiet,
        demands=Demands([require] if isinstance(require, str) else require, fail_fast, max_updates),
        record=None if record is None else Path(record),
    )
