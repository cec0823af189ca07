"""The code for sharding, on a real group of one: NCCL on a card, and gloo on the CPU."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecision
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from reference_trainer._base.shards import is_sharded
from reference_trainer.plugins import AsyncCheckpointIO
from reference_trainer.profilers import SimpleProfiler
from reference_trainer.strategies import MixedPrecision as Autocast
from tests.distributed.forks import LOOPBACK_INTERFACE, caught
from tests.on_gpu.test_process_group import BACKENDS, on_one_rank
from tests.sharding.programs import (
    Block,
    Network,
    alone,
    assert_close,
    assert_equal,
    by_data,
    fitted,
    fsdp,
    whole_weights,
)


class Saving(Network):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if (self.current_epoch, batch_idx) == (0, 2):  # Inside an accumulation window.
            self.trainer.save_checkpoint("saved.ckpt")


class ByTensor(Saving):
    def configure_model(self):
        for block in self.blocks if self.device_mesh is not None else ():
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, self.device_mesh["tensor_parallel"], plan)


CASES = {
    "one file": (Saving, lambda: fsdp(activation_checkpointing_policy={Block}), None),
    "in the background": (Saving, lambda: fsdp(state_dict_type="sharded"), AsyncCheckpointIO()),
    "offloaded": (Saving, lambda: fsdp(state_dict_type="sharded", cpu_offload=True), None),
    "by data": (Saving, by_data, None),
    "by tensor": (ByTensor, by_data, None),
}


def on_device(device, **flags):
    return alone(
        **{"accelerator": device, "devices": 1, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5, **flags}
    )


def without_launcher(work):
    def unlaunched():
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"):
            del os.environ[name]
        os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
        return work()

    return on_one_rank(unlaunched)


@pytest.mark.parametrize("case", CASES)
def test_training_saving_and_resuming_from_the_meta_device(device, case):
    kind, strategy, plugins = CASES[case]

    def work():
        profiler, model = SimpleProfiler(), kind()
        whole_run = fitted(on_device(device, strategy=strategy(), plugins=plugins, profiler=profiler), model)
        resuming = on_device(device, strategy=strategy())
        with resuming.init_module(empty_init=True):
            empty = kind(seed=1)
        resumed = fitted(resuming, empty, ckpt_path="saved.ckpt")
        loaded = whole_weights(Network.load_from_checkpoint("saved.ckpt"))
        expected = fitted(on_device(device), Saving())
        at_the_save = whole_weights(Network.load_from_checkpoint("saved.ckpt"))
        facts = is_sharded(model.blocks[0].up.weight), BACKENDS[device] in dist.get_backend()
        return facts, {row.name for row in profiler.rows()}, whole_run, resumed, expected, loaded, at_the_save

    facts, rows, whole_run, resumed, expected, loaded, at_the_save = without_launcher(work)
    assert facts == (True, True)
    assert ("[Shards].gather_weights" in rows) == (kind is not ByTensor)
    assert_equal(resumed, whole_run)
    assert_close((whole_run, loaded), (expected, at_the_save), tolerance=1e-4)


def test_mixed_precision(device):
    def scaled(**flags):
        plugin = Autocast("16-mixed", device, torch.amp.GradScaler(device, init_scale=4.0))
        return fitted(on_device(device, plugins=plugin, **flags), Network())

    def work():
        gathering_halves = fsdp(mixed_precision=MixedPrecision(torch.bfloat16, torch.float32))
        return scaled(strategy=fsdp()), fitted(on_device(device, strategy=gathering_halves), Network()), scaled()

    with_scaler, with_policy, expected = without_launcher(work)
    assert_close(with_scaler, expected, tolerance=1e-2)
    assert_close(with_policy, expected, tolerance=5e-2)


def test_a_failure_leaves_the_device_usable(device):
    class Failing(Network):
        def on_before_backward(self, loss):
            raise ValueError("planted")

    def work():
        error = caught(on_device(device, strategy=fsdp()).fit, Failing())
        return error, fitted(on_device(device, strategy=fsdp()), Network()), fitted(on_device(device), Network())

    error, again, expected = without_launcher(work)
    assert error.splitlines() == ["ValueError: planted", "Raised on rank 0 of 1."]
    assert_close(again, expected, tolerance=1e-4)
