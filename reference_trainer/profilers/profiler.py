"""What the trainer asks of a profiler."""

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from reference_trainer._base.paths import location
from reference_trainer._base.urls import Mirror
from spec import Registry
from spec.files import write_text
from spec.profiling.rows import RowPath
from spec.profiling.text import print_anywhere

_Call = TypeVar("_Call", bound=Callable[..., Any])


class Profiler(ABC):
    """Is told when each span starts and stops. A subclass needs only `start` and `stop`.

    After each entry point, failed or not, its summary is printed or, with a `filename`, written to
    `<stage>-<filename>.txt` in `dirpath`, which defaults to the trainer's `default_root_dir`. Among several ranks,
    only the first prints, and each adds `-<rank>` to the name of its files.
    """

    # Class attributes, so that a subclass works without calling `__init__`.
    dirpath: str | os.PathLike[str] | None = None
    filename: str | None = None
    _stage: str | None = None
    _default_folder = "."
    _mirror: Mirror | None = None
    _rank: int | None = None
    _local_rank: int | None = None

    def __init__(self, dirpath: str | os.PathLike[str] | None = None, filename: str | None = None) -> None:
        if dirpath is not None:
            location(dirpath, "dirpath")  # A URL that cannot be served is better found before the run.
        self.dirpath = dirpath
        self.filename = filename

    @property
    def local_rank(self) -> int:
        return self._local_rank or 0

    @abstractmethod
    def start(self, action_name: str) -> None: ...

    @abstractmethod
    def stop(self, action_name: str) -> None: ...

    def setup(self, stage: str, local_rank: int | None = None, log_dir: str | None = None) -> None:  # noqa: B027
        """An entry point has begun. No hook has run yet."""

    def teardown(self, stage: str | None) -> None:  # noqa: B027 (optional)
        """An entry point is over, and has been described."""

    def summary(self) -> str:
        return ""

    def describe(self) -> None:
        """Print the summary or, with a `filename`, write the files."""
        if not self._written(self._write_files) and (self.filename or not self._rank) and (summary := self.summary()):
            print_anywhere(summary)

    @contextmanager
    def profile(self, action_name: str) -> Iterator[str]:
        """A span around a block."""
        self.start(action_name)
        try:
            yield action_name
        finally:
            self.stop(action_name)

    def timed(self, action_name: str, function: _Call) -> _Call:
        """`function`, with a span around each call."""
        start, stop = self.start, self.stop

        def call(*args: Any, **kwargs: Any) -> Any:
            start(action_name)
            try:
                return function(*args, **kwargs)
            finally:
                stop(action_name)

        return cast(_Call, call)

    # The trainer calls the methods below. Subclasses override `setup`, `describe` and `teardown` instead.

    def join_ranks(self, rank: int, local_rank: int) -> None:
        self._rank, self._local_rank = rank, local_rank

    def timed_together(self, rows: Sequence[RowPath], working: RowPath, function: _Call) -> _Call | None:
        """`function`, counted once in each of `rows` and timed in `working`; `None` if each span has to be opened."""
        return None

    def counter(self, rows: Sequence[RowPath]) -> Callable[..., None] | None:
        """A function that only counts once in each of `rows`; `None` if each span has to be opened."""
        return None

    def begin_entry_point(self, stage: str, default_folder: str, device: torch.device, registry: Registry) -> None:
        self._stage, self._default_folder = stage, default_folder
        self.setup(stage=stage, local_rank=self._local_rank, log_dir=default_folder)

    def end_entry_point(self, stage: str, default_folder: str) -> None:
        self._stage, self._default_folder = stage, default_folder
        try:
            self.describe()
        finally:
            self.teardown(stage=stage)
        if self._mirror is not None:  # Not every file is written by `describe`.
            self._mirror.try_to_push()

    def _written(self, write: Callable[[], None]) -> bool:
        if self.filename:
            try:
                write()
                self._upload()
                return True
            except OSError as error:  # Raising would hide the error of a failed run, or fail one that has finished.
                warnings.warn(f"The profile cannot be written, so it is printed: {error}", stacklevel=3)
        return False

    def _write_files(self) -> None:
        if summary := self.summary():
            write_text(self._file(".txt"), summary + "\n")

    def _file(self, ending: str, *, per_rank: bool = True) -> Path:
        if per_rank and self._rank is not None:
            ending = f"-{self._rank}{ending}"
        stem = self.filename or "profile"
        return self._local_folder() / (f"{self._stage}-{stem}{ending}" if self._stage else f"{stem}{ending}")

    def _local_folder(self) -> Path:
        folder = location(self.dirpath or self._default_folder, "dirpath")
        if isinstance(folder, Path):
            return folder
        if self._mirror is None or self._mirror.url != folder:
            self._mirror = Mirror(folder)
        return self._mirror.folder

    def _upload(self) -> None:
        try:
            if self._mirror is not None:
                self._mirror.push()
        except Exception as error:  # Each store's client has errors of its own.
            raise OSError(str(error)) from error


class PassThroughProfiler(Profiler):
    """The profiler of a trainer that has none. It wraps nothing, so it costs nothing."""

    def start(self, action_name: str) -> None:
        """Nothing is recorded."""

    def stop(self, action_name: str) -> None:
        """Nothing is recorded."""

    def timed(self, action_name: str, function: _Call) -> _Call:
        return function

    def timed_together(self, rows: Sequence[RowPath], working: RowPath, function: _Call) -> _Call | None:
        return function if type(self) is PassThroughProfiler else None
