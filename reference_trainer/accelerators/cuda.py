"""A CUDA device, measured with torch's allocator and, where `nvidia-ml-py` is installed, NVML."""

from collections.abc import Callable
from contextlib import suppress

import torch

from reference_trainer.accelerators.accelerator import Accelerator, Device


class CUDAAccelerator(Accelerator):
    @staticmethod
    def is_available() -> bool:
        return torch.cuda.is_available()

    @staticmethod
    def auto_device_count() -> int:
        return torch.cuda.device_count()

    def device(self, index: int) -> torch.device:
        return torch.device("cuda", index)

    def setup_device(self, device: torch.device) -> None:
        torch.cuda.set_device(device)

    def get_device_stats(self, device: Device) -> dict[str, float]:
        allocator = torch.cuda.memory_stats(device)  # Empty until CUDA is first used.
        return {
            "allocated_memory_bytes": allocator.get("allocated_bytes.all.current", 0),
            "peak_allocated_memory_bytes": allocator.get("allocated_bytes.all.peak", 0),
            "reserved_memory_bytes": allocator.get("reserved_bytes.all.current", 0),
            "total_memory_bytes": torch.cuda.get_device_properties(device).total_memory,
            **_from_nvml("utilization_percent", lambda: torch.cuda.utilization(device)),
        }

    def get_all_device_stats(self, device: Device) -> dict[str, float]:
        return {
            **self.get_device_stats(device),
            **_from_nvml("memory_utilization_percent", lambda: torch.cuda.memory_usage(device)),
            **_from_nvml("temperature_celsius", lambda: torch.cuda.temperature(device)),
            **_from_nvml("power_watts", lambda: torch.cuda.power_draw(device) / 1000),
            **_from_nvml("clock_megahertz", lambda: torch.cuda.clock_rate(device)),
            **{f"allocator.{name}": value for name, value in torch.cuda.memory_stats(device).items()},
        }


def _from_nvml(name: str, read: Callable[[], float]) -> dict[str, float]:
    # NVML may be absent, or lack one figure on one card (as under MIG). Its errors share no base with torch's.
    with suppress(Exception):
        return {name: read()}
    return {}
