"""What the suite does to a run from outside: signals, and damage to its checkpoint."""

import signal
import struct
from pathlib import Path

from conformance.contract import Unsupported


class Sigterm:
    """Compares the process's SIGTERM handler with the one that it had at `remember`."""

    def __init__(self) -> None:
        self.remember()

    def remember(self) -> None:
        self._earlier = signal.getsignal(signal.SIGTERM)

    def is_unchanged(self) -> bool:
        return signal.getsignal(signal.SIGTERM) == self._earlier

    def restore(self) -> None:
        if not self.is_unchanged():
            signal.signal(signal.SIGTERM, self._earlier)

    def send(self) -> None:
        if self.is_unchanged():
            raise Unsupported("The trainer does not handle SIGTERM, which therefore ends its process at once.")
        signal.raise_signal(signal.SIGTERM)


def damage(checkpoint: Path, how: str, weights: list[float]) -> None:
    if not checkpoint.is_file():
        raise Unsupported("The trainer's checkpoint is not a single file.")
    contents = bytearray(checkpoint.read_bytes())
    if how == "truncated":
        del contents[len(contents) // 2 :]
    elif (place := contents.find(struct.pack(f"={len(weights)}f", *weights))) >= 0:
        contents[place + 2] ^= 0x10
    else:
        raise Unsupported("The trainer's checkpoint does not hold the weights as plain bytes.")
    checkpoint.write_bytes(contents)
