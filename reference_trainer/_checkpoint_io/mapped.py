"""Keeps what has been read of a checkpoint that is mapped into memory from adding up in this process."""

import ctypes
import mmap
import os
import sys
from pathlib import Path

from torch import Tensor


class MappedFile:
    """Where in this process's memory the file lies, as Linux lists it. Elsewhere, and for `None`, this does nothing."""

    def __init__(self, path: Path | None) -> None:
        self._ranges: list[range] = []
        listing = Path("/proc/self/maps")
        if path is None or sys.platform != "linux" or not listing.exists():
            return
        name = os.fsencode(path.resolve())
        for line in listing.read_bytes().splitlines():
            addresses, *_, file = line.split(maxsplit=5)
            if file == name:
                self._ranges.append(range(*(int(address, 16) for address in addresses.split(b"-"))))

    def release(self, tensor: Tensor) -> None:
        """Give back the file's pages, if the tensor lies in them. Nothing may have been written to them."""
        address = tensor.untyped_storage().data_ptr()
        for pages in (each for each in self._ranges if address in each):
            ctypes.CDLL(None).madvise(ctypes.c_void_p(pages.start), ctypes.c_size_t(len(pages)), mmap.MADV_DONTNEED)
