"""The GPU of an Apple silicon Mac."""

import platform

import torch

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer.accelerators.accelerator import Accelerator, Device


class MPSAccelerator(Accelerator):
    @staticmethod
    def is_available() -> bool:
        # Torch also finds the GPUs of Intel Macs, which Lightning leaves unused.
        return torch.backends.mps.is_available() and platform.machine() == "arm64"

    def device(self, index: int) -> torch.device:
        if index:
            raise MisconfigurationException(f"There is one MPS device, so none has the index {index}. Use `devices=1`.")
        return torch.device("mps", 0)

    def get_device_stats(self, device: Device) -> dict[str, float]:
        stats: dict[str, float] = {
            "allocated_memory_bytes": torch.mps.current_allocated_memory(),
            "reserved_memory_bytes": torch.mps.driver_allocated_memory(),
        }
        if hasattr(torch.mps, "recommended_max_memory"):  # From torch 2.5.
            stats["total_memory_bytes"] = torch.mps.recommended_max_memory()
        return stats
