"""What the suite does to a run from outside: exceptions, signals, and damage to its checkpoint."""

import builtins
import io
import logging
import signal
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

from conformance.contract import Unsupported


class PlantedFault(Exception):
    """What a hook raises when a scenario asks it to fail."""


class PlantedTypeError(TypeError):
    """A user's own kind of a built-in error."""


class StructuredFault(Exception):
    """It cannot be built again from a message alone."""

    def __init__(self, *, site: str) -> None:
        super().__init__(f"planted in {site}")


def planted(kind: str, site: str) -> BaseException:
    """Return an exception of the kind that `Call.fault` names."""
    if kind == "structured":
        return StructuredFault(site=site)
    if kind == "no_message":
        return PlantedFault()
    if kind == "two_values":
        return PlantedFault(f"planted in {site}", "its second value")
    own = {"error": PlantedFault, "subclass": PlantedTypeError}
    fault: BaseException = (own.get(kind) or getattr(builtins, kind))(f"planted in {site}")
    return fault


@contextmanager
def hearing_output(hear: Callable[[str], object]) -> Iterator[None]:
    """Capture all that the block prints or logs, and hand it to `hear` afterwards."""
    text = io.StringIO()
    logs = patch.object(logging.Logger, "handle", lambda logger, record: print(record.getMessage(), file=text))
    try:
        with redirect_stdout(text), redirect_stderr(text), logs:
            yield
    finally:
        hear(text.getvalue())


def is_same(error: object, fault: BaseException | None) -> bool:
    """Return whether the error is the fault, or one of its type that keeps its message and adds context."""
    return fault is not None and (error is fault or (type(error) is type(fault) and str(fault) in str(error)))


class Sigterm:
    """Compares the process's SIGTERM handler with the one that it had at `remember`."""

    def __init__(self) -> None:
        self.remember()

    def remember(self) -> None:
        self._earlier = signal.getsignal(signal.SIGTERM)

    def is_unchanged(self) -> bool:
        return signal.getsignal(signal.SIGTERM) == self._earlier

    def send(self) -> None:
        if self.is_unchanged():
            raise Unsupported("The trainer does not handle SIGTERM, which therefore ends its process at once.")
        signal.raise_signal(signal.SIGTERM)


def damage(checkpoint: Path, how: str, weights: list[float]) -> Path:
    """Damage the checkpoint or, in a folder, the file that holds the weights. Return that file."""
    files = [path for path in (checkpoint, *sorted(checkpoint.rglob("*"))) if path.is_file()]
    if not files:
        raise Unsupported("Nothing was saved at `kit.checkpoint_path`, so there is nothing to damage.")
    packed = struct.pack(f"={len(weights)}f", *weights)
    holders = [path for path in files if packed in path.read_bytes()]
    if not holders and (how == "flipped" or len(files) > 1):
        raise Unsupported("The trainer's checkpoint does not hold the weights as plain bytes.")
    # A folder may keep earlier copies, and any of them may be the one that is read.
    for file in holders or files:
        if how == "missing":
            file.unlink()
            continue
        contents = bytearray(file.read_bytes())
        if how == "truncated":
            del contents[len(contents) // 2 :]
        else:
            contents[contents.find(packed) + 2] ^= 0x10
        file.write_bytes(contents)
    return (holders or files)[0]
