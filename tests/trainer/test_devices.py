"""Accelerators, with and without a trainer."""

import importlib.machinery
import platform
import re
import sys
from types import SimpleNamespace

import pytest
import torch

from reference_trainer import MisconfigurationException
from reference_trainer.accelerators import CPUAccelerator, CUDAAccelerator, MPSAccelerator, XLAAccelerator
from tests.programs import Regression, trainer
from tests.trainer.helpers import Sized, module
from tests.trainer.simulated_gpu import needs_cuda

LARGE = 256 * 2**20
needs_mps = pytest.mark.skipif(not MPSAccelerator.is_available(), reason="torch finds no MPS device")
needs_xla = pytest.mark.skipif(not XLAAccelerator.is_available(), reason="`torch_xla` is not installed")


@pytest.mark.parametrize(
    ("accelerator", "device", "figure"),
    [
        (CPUAccelerator, "cpu", "process_memory_bytes"),
        pytest.param(CUDAAccelerator, "cuda:0", "allocated_memory_bytes", marks=needs_cuda),
        pytest.param(MPSAccelerator, "mps", "allocated_memory_bytes", marks=needs_mps),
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


@needs_xla
def test_a_large_tensor_moves_the_stats_of_real_xla():
    import torch_xla

    accelerator = XLAAccelerator()
    device = accelerator.device(0)
    before = accelerator.get_device_stats(device)
    large = torch.arange(LARGE // 4, dtype=torch.int32, device=device)
    torch_xla.sync(wait=True)
    figure = "process_memory_bytes" if torch_xla.runtime.device_type() == "CPU" else "allocated_memory_bytes"
    assert accelerator.get_device_stats(device)[figure] - before[figure] > large.nbytes / 2


def test_the_hosts_keys_name_their_units():
    few, every = CPUAccelerator().get_device_stats("cpu"), CPUAccelerator().get_all_device_stats("cpu")
    assert few.keys() < every.keys()
    assert [key for key in every if not re.search("_(bytes|percent|seconds|count)$", key)] == []


@pytest.fixture
def card(monkeypatch):
    """What the allocator reports, in its own nested form, for an absent card."""
    nested = {"allocated_bytes": {"all": {"current": 1, "peak": 2}}, "reserved_bytes": {"all": {"current": 3}}}
    monkeypatch.setattr(torch.cuda.memory, "memory_stats_as_nested_dict", lambda device: nested)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=4))
    return {
        "allocated_memory_bytes": 1,
        "peak_allocated_memory_bytes": 2,
        "reserved_memory_bytes": 3,
        "total_memory_bytes": 4,
    }


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a machine on which NVML finds no card")
def test_cuda_stats_do_without_nvml(card):
    assert CUDAAccelerator().get_device_stats("cuda:0") == card


def test_cuda_stats_hold_what_nvml_can_give(card, monkeypatch):
    def unsupported(device):
        raise Exception("Not Supported")  # NVML's errors derive straight from `Exception`.

    for name in ("memory_usage", "temperature", "clock_rate"):
        monkeypatch.setattr(torch.cuda, name, unsupported)
    monkeypatch.setattr(torch.cuda, "utilization", lambda device: 55)
    monkeypatch.setattr(torch.cuda, "power_draw", lambda device: 250_000)
    few, every = CUDAAccelerator().get_device_stats(0), CUDAAccelerator().get_all_device_stats(0)
    assert few == {**card, "utilization_percent": 55}
    assert every == {
        **few,
        "power_watts": 250,
        "allocator.allocated_bytes.all.current": 1,
        "allocator.allocated_bytes.all.peak": 2,
        "allocator.reserved_bytes.all.current": 3,
    }


def test_mps_stats_come_from_torchs_allocator(monkeypatch):
    for name, value in {"currentAllocatedMemory": 1, "driverAllocatedMemory": 2, "recommendedMaxMemory": 3}.items():
        monkeypatch.setattr(torch._C, f"_mps_{name}", lambda value=value: value, raising=False)
    expected = {"allocated_memory_bytes": 1, "reserved_memory_bytes": 2, "total_memory_bytes": 3}
    assert MPSAccelerator().get_device_stats("mps") == expected


@pytest.mark.parametrize(("device", "asked_for"), [("xla:1", "xla:1"), (1, "xla:1"), (torch.device("xla"), "xla:0")])
def test_tpu_stats_come_from_the_memory_info(monkeypatch, device, asked_for):
    memory = {asked_for: {"bytes_used": 1, "bytes_limit": 3, "peak_bytes_used": 2}}
    if XLAAccelerator.is_available():  # Then only the chip is missing.
        import torch_xla

        monkeypatch.setattr(torch_xla.runtime, "device_type", lambda: "TPU")
        monkeypatch.setattr(torch_xla._XLAC, "_xla_memory_info", memory.get)
    else:
        modules = {
            "torch_xla": SimpleNamespace(__spec__=importlib.machinery.ModuleSpec("torch_xla", None)),
            "torch_xla.runtime": SimpleNamespace(device_type=lambda: "TPU"),
            "torch_xla.core.xla_model": SimpleNamespace(get_memory_info=lambda device: memory[str(device)]),
        }
        for name, stand_in in modules.items():
            monkeypatch.setitem(sys.modules, name, stand_in)
    expected = {"allocated_memory_bytes": 1, "peak_allocated_memory_bytes": 2, "total_memory_bytes": 3}
    assert XLAAccelerator().get_device_stats(device) == expected


def test_xla_says_what_it_lacks(monkeypatch):
    with pytest.raises(MisconfigurationException, match="stats only"):
        XLAAccelerator().setup_device(torch.device("xla"))
    monkeypatch.setitem(sys.modules, "torch_xla", None)
    with pytest.raises(ModuleNotFoundError, match="need `torch_xla`"):
        XLAAccelerator().get_device_stats("xla:0")


@pytest.mark.parametrize(
    ("found", "machine", "name", "device"),
    [
        ("mps", "arm64", "auto", "mps:0"),
        ("mps", "arm64", "gpu", "mps:0"),
        ("mps", "arm64", "mps", "mps:0"),
        ("mps", "arm64", "cpu", "cpu"),
        ("mps", "arm64", "cuda", None),
        ("mps", "x86_64", "auto", "cpu"),
        ("cuda", "x86_64", "auto", "cuda:0"),
        ("cuda", "x86_64", "gpu", "cuda:0"),
        ("cuda", "x86_64", "mps", None),
        ("nothing", "x86_64", "auto", "cpu"),
        ("nothing", "x86_64", "gpu", None),
    ],
)
def test_a_name_chooses_among_the_devices_that_are_there(monkeypatch, found, machine, name, device):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: found == "mps")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: found == "cuda")
    monkeypatch.setattr(platform, "machine", lambda: machine)
    if device is None:
        with pytest.raises(MisconfigurationException, match="no such device"):
            trainer(accelerator=name)
    else:
        assert str(trainer(accelerator=name).strategy.root_device) == device
