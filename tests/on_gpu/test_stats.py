"""What `DeviceStatsMonitor` logs of a real device."""

import gc

import pytest
import torch

from reference_trainer.accelerators import CUDAAccelerator
from reference_trainer.callbacks import DeviceStatsMonitor
from tests.on_gpu.helpers import Rows
from tests.programs import loader, trainer
from tests.trainer.helpers import module
from tests.trainer.simulated_gpu import needs_cuda

LARGE = 256 * 2**20


def test_the_log_shows_a_tensor_come_and_go(device):
    held, logger = [], Rows()

    def training_step(self, batch, batch_idx):
        held[:] = [torch.ones(LARGE, dtype=torch.uint8, device=self.device)] if batch_idx == 2 else []
        return self.loss(batch)

    gc.collect()
    fitted = trainer(accelerator=device, logger=logger, log_every_n_steps=1, callbacks=DeviceStatsMonitor())
    fitted.fit(module(training_step=training_step), loader(4))
    key = "allocated_memory_bytes" if device == "cuda" else "process_memory_bytes"
    _, before, during, after = logger.column(f"DeviceStatsMonitor.on_train_batch_end/{key}")
    assert [during - before, during - after] == pytest.approx([LARGE, LARGE], rel=0.1)


@needs_cuda
def test_the_memory_figures_are_in_order():
    held = torch.ones(LARGE, dtype=torch.uint8, device="cuda")
    stats = CUDAAccelerator().get_device_stats("cuda:0")
    assert held.nbytes <= stats["allocated_memory_bytes"] <= stats["peak_allocated_memory_bytes"]
    assert stats["allocated_memory_bytes"] <= stats["reserved_memory_bytes"] < stats["total_memory_bytes"]
    assert stats["total_memory_bytes"] == pytest.approx(torch.cuda.mem_get_info(0)[1], rel=0.05)


@needs_cuda
def test_nvmls_figures_have_the_units_that_their_keys_name(record_property):
    pytest.importorskip("pynvml", reason="`nvidia-ml-py` is not installed")
    ranges = {
        "utilization_percent": (0, 100),
        "memory_utilization_percent": (0, 100),
        "temperature_celsius": (5, 110),
        "power_watts": (1, 2000),
        "clock_megahertz": (100, 5000),
    }
    stats = CUDAAccelerator().get_all_device_stats("cuda:0")
    given = {key: stats[key] for key in ranges if key in stats}  # A card may lack some.
    record_property("NVML", str(given))
    assert given
    assert [key for key, value in given.items() if not ranges[key][0] <= value <= ranges[key][1]] == []
