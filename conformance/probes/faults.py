"""What the suite does to a run from outside: signals, and damage to its checkpoint."""

import signal
import struct
from pathlib import Path
from typing import Any

from conformance.contract import Unsupported


def termination_handler() -> Any:
    return signal.getsignal(signal.SIGTERM)


def restore_handler(handler: Any) -> None:
    if termination_handler() != handler:
        signal.signal(signal.SIGTERM, handler)


def terminate(earlier_handler: Any) -> None:
    """Send SIGTERM to this process, if the trainer has prepared for it."""
    if termination_handler() == earlier_handler:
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
