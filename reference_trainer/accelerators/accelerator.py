"""Finds, prepares and measures a device."""

from abc import ABC, abstractmethod

import torch


class Accelerator(ABC):
    """One kind of device."""

    @staticmethod
    @abstractmethod
    def is_available() -> bool: ...

    @abstractmethod
    def device(self, index: int) -> torch.device:
        """The device of this kind with that index."""

    @abstractmethod
    def get_device_stats(self, device: torch.device | str | int) -> dict[str, float]:
        """The device's current figures, each with its unit in its name."""

    def setup_device(self, device: torch.device) -> None:  # noqa: B027 (most devices need no preparation)
        """Prepare `device` for a run."""


class CPUAccelerator(Accelerator):
    @staticmethod
    def is_available() -> bool:
        return True

    def device(self, index: int) -> torch.device:
        return torch.device("cpu")

    def get_device_stats(self, device: torch.device | str | int) -> dict[str, float]:
        import psutil  # Only those who ask for stats pay for the import.

        memory = psutil.virtual_memory()
        return {
            "utilization_percent": psutil.cpu_percent(),
            "process_memory_bytes": psutil.Process().memory_info().rss,
            "available_memory_bytes": memory.available,
            "total_memory_bytes": memory.total,
        }


class CUDAAccelerator(Accelerator):
    @staticmethod
    def is_available() -> bool:
        return torch.cuda.is_available()

    def device(self, index: int) -> torch.device:
        return torch.device("cuda", index)

    def setup_device(self, device: torch.device) -> None:
        torch.cuda.set_device(device)

    def get_device_stats(self, device: torch.device | str | int) -> dict[str, float]:
        return {
            "allocated_memory_bytes": torch.cuda.memory_allocated(device),
            "reserved_memory_bytes": torch.cuda.memory_reserved(device),
            "total_memory_bytes": torch.cuda.get_device_properties(device).total_memory,
        }
