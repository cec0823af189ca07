"""Hands the host memory of freed gathers back to the system.

glibc often cannot reuse a freed block for the next aligned one of its size, and keeps it. Each layer's gather then
takes new memory, until a rank on the CPU holds as much as it would without sharding.
"""

import ctypes
import platform
from collections.abc import Iterable

from torch import Tensor

SMALL_MODEL = 64 * 2**20
"""Bytes of weights below which nothing is handed back: there is little to gain, and pages take time to get again."""
_TRIMS_IN_A_PASS = 8


class Heap:
    """Trims the heap a few times in each pass through a large model."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        size = _whole_size(parameters)
        is_worth_it = size >= SMALL_MODEL and platform.libc_ver()[0] == "glibc"
        self._trim = ctypes.CDLL(None).malloc_trim if is_worth_it else None
        self._allowance = size // _TRIMS_IN_A_PASS
        self._freed = 0

    def note_freed(self, parameters: Iterable[Tensor]) -> None:
        """Call this when the gathered forms of these parameters have been freed."""
        if self._trim is None:
            return
        self._freed += _whole_size(parameters)
        if self._freed >= self._allowance:
            self._freed = 0
            self._trim(ctypes.c_size_t(0))


def _whole_size(parameters: Iterable[Tensor]) -> int:
    """Return their bytes when they are gathered, which is what a sharded tensor's shape describes."""
    return sum(parameter.numel() * parameter.element_size() for parameter in parameters)
