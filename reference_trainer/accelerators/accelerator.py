"""Finds, prepares and measures a device."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from reference_trainer._base.errors import MisconfigurationException

Device = torch.device | str | int


class Accelerator(ABC):
    """One kind of device. A subclass defines `is_available`, and either `device` or `get_parallel_devices`."""

    @staticmethod
    @abstractmethod
    def is_available() -> bool: ...

    @classmethod
    def name(cls) -> str:
        return cls.__name__.removesuffix("Accelerator").lower()

    @staticmethod
    def auto_device_count() -> int:
        """Return how many devices a job on several ranks takes under `devices="auto"`."""
        return 1

    @staticmethod
    def parse_devices(devices: Any) -> Any:
        """Turn the trainer's `devices` into what `get_parallel_devices` takes: by default, a count or indices."""
        if not isinstance(devices, str):
            return devices
        parts = [part.strip() for part in devices.removesuffix(",").split(",")]
        if not all(part.isdecimal() for part in parts):
            return devices
        return [int(part) for part in parts] if "," in devices else int(devices)

    @classmethod
    def get_parallel_devices(cls, devices: Any) -> list[torch.device]:
        """Return the devices for a count, or for a list of indices."""
        if cls.device is Accelerator.device:
            raise MisconfigurationException(f"`{cls.__name__}` has to define `device` or `get_parallel_devices`.")
        parsed = cls.parse_devices(devices)
        return [cls().device(index) for index in (range(parsed) if isinstance(parsed, int) else parsed)]

    def device(self, index: int) -> torch.device:
        """The device of this kind with that index."""
        return self.get_parallel_devices(self.parse_devices(index + 1))[index]

    def get_device_stats(self, device: Device) -> dict[str, float]:
        """A few current figures of the device, each with its unit in its name."""
        raise NotImplementedError(f"`{type(self).__name__}` does not define `get_device_stats`.")

    def get_all_device_stats(self, device: Device) -> dict[str, float]:
        """Those, and every other figure that the device gives."""
        return self.get_device_stats(device)

    def setup_device(self, device: torch.device) -> None:  # noqa: B027 (most devices need no preparation)
        """Prepare `device` for a run."""

    def setup(self, trainer: Any) -> None:  # noqa: B027 (optional)
        """The module is about to be moved to the device."""

    def teardown(self) -> None:  # noqa: B027 (optional)
        """An entry point is over, and the module is back on the host."""
