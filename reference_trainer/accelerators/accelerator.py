"""Finds, prepares and measures a device."""

from abc import ABC, abstractmethod

import torch

Device = torch.device | str | int


class Accelerator(ABC):
    """One kind of device."""

    @staticmethod
    @abstractmethod
    def is_available() -> bool: ...

    @abstractmethod
    def device(self, index: int) -> torch.device:
        """The device of this kind with that index."""

    @abstractmethod
    def get_device_stats(self, device: Device) -> dict[str, float]:
        """A few current figures of the device, each with its unit in its name."""

    def get_all_device_stats(self, device: Device) -> dict[str, float]:
        """Those, and every other figure that the device gives."""
        return self.get_device_stats(device)

    def setup_device(self, device: torch.device) -> None:  # noqa: B027 (most devices need no preparation)
        """Prepare `device` for a run."""
