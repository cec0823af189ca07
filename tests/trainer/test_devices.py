"""Accelerators, with and without a trainer."""

import pytest
import torch

from reference_trainer import MisconfigurationException
from reference_trainer.accelerators import CPUAccelerator, CUDAAccelerator
from tests.programs import Regression, trainer
from tests.trainer.helpers import Sized, module

LARGE = 256 * 2**20
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA device")


@pytest.mark.parametrize(
    ("accelerator", "device", "figure"),
    [
        (CPUAccelerator, "cpu", "process_memory_bytes"),
        pytest.param(CUDAAccelerator, "cuda:0", "allocated_memory_bytes", marks=needs_cuda),
    ],
)
def test_a_large_tensor_moves_the_device_stats(accelerator, device, figure):
    before = accelerator().get_device_stats(device)
    large = torch.ones(LARGE, dtype=torch.uint8, device=device)
    after = accelerator().get_device_stats(device)
    assert all(isinstance(value, int | float) for value in after.values())
    assert after[figure] - before[figure] > large.numel() / 2


@needs_cuda
def test_training_on_cuda_agrees_with_the_cpu():
    devices = set()

    def training_step(self, batch):
        devices.update((batch[0].device.type, self.device.type))
        return self.loss(batch)

    on_cuda, on_cpu = module(training_step=training_step), Regression()
    trainer(accelerator="cuda").fit(on_cuda, Sized(4), Sized(2))
    trainer().fit(on_cpu, Sized(4), Sized(2))
    assert devices == {"cuda"}
    torch.testing.assert_close(on_cuda.state_dict(), on_cpu.state_dict())


def test_an_absent_device_is_refused():
    class Absent(CPUAccelerator):
        is_available = staticmethod(lambda: False)

    with pytest.raises(MisconfigurationException, match="no such device"):
        trainer(accelerator=Absent())
