"""A TPU or another device of `torch_xla`, which is imported only on use."""

import importlib
import importlib.util
from typing import Any

import torch

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer.accelerators.accelerator import Accelerator, Device
from reference_trainer.accelerators.cpu import CPUAccelerator

_NAMES = {
    "bytes_used": "allocated_memory_bytes",
    "peak_bytes_used": "peak_allocated_memory_bytes",
    "bytes_limit": "total_memory_bytes",
}


class XLAAccelerator(Accelerator):
    """Measures an XLA device. The trainer cannot train on one."""

    @staticmethod
    def is_available() -> bool:
        return importlib.util.find_spec("torch_xla") is not None

    def device(self, index: int) -> torch.device:
        return torch.device("xla", index)

    def setup_device(self, device: torch.device) -> None:
        raise MisconfigurationException(
            "`XLAAccelerator` gives device stats only: the trainer does not run XLA's lazy graphs. "
            'Use `accelerator="cpu"`, "cuda" or "mps".'
        )

    def get_device_stats(self, device: Device) -> dict[str, float]:
        if _xla("runtime").device_type() == "CPU":  # That backend has no allocator stats. Its memory is the host's.
            return CPUAccelerator().get_device_stats("cpu")
        place = self.device(device) if isinstance(device, int) else torch.device(device)
        memory = _xla("core.xla_model").get_memory_info(self.device(0) if place.index is None else place)
        return {ours: memory[theirs] for theirs, ours in _NAMES.items() if theirs in memory}


def _xla(module: str) -> Any:
    if not XLAAccelerator.is_available():
        raise ModuleNotFoundError("XLA device stats need `torch_xla`. Install the release that matches your torch.")
    return importlib.import_module(f"torch_xla.{module}")
