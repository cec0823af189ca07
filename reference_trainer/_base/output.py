"""Keeps a standard output that is gone, full or stuck from ending a run before it has saved."""

import errno
import io
import os
import select
import sys
from contextlib import suppress
from functools import partial
from typing import Any

_GONE = (errno.EPIPE, errno.EIO, errno.ECONNRESET)
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PATIENCE_SECONDS = 1.0
_CHUNK = 512
"""A pipe that is ready takes at least this many bytes without blocking."""


class GuardedOutput:
    """Drops what cannot be written to standard output and error, whoever writes it: the trainer, a bar or `print`.

    It stands in for `write` on the streams' lowest layer, so `sys.stdout` stays the object that it was.
    """

    def __init__(self) -> None:
        self._guarded: list[io.FileIO] = []
        self._is_hurried = False

    def start(self) -> None:
        """Begin to guard each stream that is a real file."""
        for stream in _streams():
            buffer = getattr(stream, "buffer", None)
            raw = getattr(buffer, "raw", buffer)
            if type(raw) is io.FileIO and "write" not in vars(raw):  # An outer run may be guarding it.
                vars(raw)["write"] = partial(self._write, raw)
                self._guarded.append(raw)

    def end(self) -> None:
        """Stop guarding, after a flush: one that fails when Python exits turns the exit status into 120."""
        for stream in _streams():
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
        while self._guarded:
            del vars(self._guarded.pop())["write"]

    def hurry(self) -> None:
        """Wait no longer for a reader that has stopped reading. A write that is blocked on one then returns."""
        self._is_hurried = True
        for raw in self._guarded:
            if not raw.closed:
                _abandon_if_stuck(raw.fileno())

    def _write(self, raw: io.FileIO, data: Any) -> int:
        """Write as `raw` would, but report success for what a reader that is gone or a full disk does not take."""
        content = memoryview(data).cast("B")
        try:
            if not self._is_hurried:
                return io.FileIO.write(raw, content)
            for start in range(0, len(content), _CHUNK):
                _abandon_if_stuck(raw.fileno())
                io.FileIO.write(raw, content[start : start + _CHUNK])
        except OSError as error:
            if error.errno in _GONE:
                _abandon(raw.fileno())
            elif error.errno not in _FULL:
                raise
        return len(content)


def _streams() -> list[Any]:
    return [stream for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__) if stream is not None]


def _abandon_if_stuck(descriptor: int) -> None:
    """Give the stream up if it does not become ready for a write in time."""
    with suppress(OSError, ValueError):  # On Windows, only sockets can be asked.
        _, ready, _ = select.select([], [descriptor], [], _PATIENCE_SECONDS)
        if not ready:
            _abandon(descriptor)


def _abandon(descriptor: int) -> None:
    """Send all later output to the null device, also that of C code and of exit handlers."""
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, descriptor)
    os.close(null)
