"""What the trainer asks of a profiler."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

_Call = TypeVar("_Call", bound=Callable[..., Any])


class Profiler(ABC):
    """Is told when each span starts and stops.

    After each entry point its summary is printed or, with a `filename`, written to `<stage>-<filename>.txt` in
    `dirpath`, which defaults to the trainer's `default_root_dir`.
    """

    dirpath: str | os.PathLike[str] | None = None
    filename: str | None = None

    def __init__(self, dirpath: str | os.PathLike[str] | None = None, filename: str | None = None) -> None:
        self.dirpath = dirpath
        self.filename = filename

    @abstractmethod
    def start(self, action_name: str) -> None: ...

    @abstractmethod
    def stop(self, action_name: str) -> None: ...

    def summary(self) -> str:
        return ""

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

    def _report(self, stage: str, default_folder: str) -> None:
        summary = self.summary()
        if summary and self.filename:
            path = Path(self.dirpath or default_folder) / f"{stage}-{self.filename}.txt"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(summary + "\n", encoding="utf-8")
        elif summary:
            print(summary)


class PassThroughProfiler(Profiler):
    """The profiler of a trainer that has none. It wraps nothing, so it costs nothing."""

    def start(self, action_name: str) -> None:
        """Nothing is recorded."""

    def stop(self, action_name: str) -> None:
        """Nothing is recorded."""

    def timed(self, action_name: str, function: _Call) -> _Call:
        return function
