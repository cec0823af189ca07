"""The host, measured with psutil."""

import torch

from reference_trainer.accelerators.accelerator import Accelerator, Device


class CPUAccelerator(Accelerator):
    @staticmethod
    def is_available() -> bool:
        return True

    def device(self, index: int) -> torch.device:
        return torch.device("cpu")

    def get_device_stats(self, device: Device) -> dict[str, float]:
        import psutil  # Only those who ask for stats pay for the import.

        memory = psutil.virtual_memory()
        return {
            "utilization_percent": psutil.cpu_percent(),
            "process_memory_bytes": psutil.Process().memory_info().rss,
            "available_memory_bytes": memory.available,
            "total_memory_bytes": memory.total,
        }

    def get_all_device_stats(self, device: Device) -> dict[str, float]:
        import psutil

        process, swap = psutil.Process(), psutil.swap_memory()
        times = process.cpu_times()
        return self.get_device_stats(device) | {
            "process_virtual_memory_bytes": process.memory_info().vms,
            "process_user_seconds": times.user,
            "process_system_seconds": times.system,
            "process_threads_count": process.num_threads(),
            "used_swap_bytes": swap.used,
            "total_swap_bytes": swap.total,
        }
