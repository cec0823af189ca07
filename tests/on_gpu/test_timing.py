"""The profile's CUDA events, against kernels whose length the host's clock has measured."""

import time

import pytest
import torch

from reference_trainer.profilers import SimpleProfiler
from tests.programs import Regression, loader, trainer
from tests.trainer.simulated_gpu import needs_cuda

pytestmark = needs_cuda

STEPS = 8
CYCLES = {"on_after_batch_transfer": 5 * 10**7, "training_step": 15 * 10**7, "on_after_backward": 10**8}
"""25 to 75 ms at 2 GHz, beside which the model's own kernels are nothing."""


class Spinning(Regression):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        torch.cuda._sleep(CYCLES["on_after_batch_transfer"])
        return batch

    def training_step(self, batch):
        torch.cuda._sleep(CYCLES["training_step"])
        return self.loss(batch)

    def on_after_backward(self):
        torch.cuda._sleep(CYCLES["on_after_backward"])

    def on_train_batch_end(self, *args):
        torch.cuda.synchronize()


def seconds_of(cycles):
    torch.cuda.synchronize()
    started = time.perf_counter()
    torch.cuda._sleep(cycles)
    torch.cuda.synchronize()
    return time.perf_counter() - started


def profiled_over_known(cuda_events):
    """For each hook, its self time over that of its kernels. For the hook that waits, over that of all kernels."""
    batches = [tuple(each.pin_memory() for each in batch) for batch in loader(STEPS)]
    trainer(accelerator="cuda").fit(Spinning(), iter(batches))  # Loads the kernels, and brings the card's clock up.
    known = {hook: seconds_of(STEPS * cycles) for hook, cycles in CYCLES.items()}
    known["on_train_batch_end"] = sum(known.values())
    fitted = trainer(accelerator="cuda", profiler=SimpleProfiler(cuda_events=cuda_events))
    fitted.fit(Spinning(), iter(batches))
    rows = {row.name: row.self_time for row in fitted.profiler.rows()}
    return {hook: round(rows[f"[Module]Spinning.{hook}"] / seconds, 3) for hook, seconds in known.items()}


def test_events_give_each_kernel_to_the_hook_that_launched_it(record_property):
    ratios = profiled_over_known(cuda_events=True)
    record_property("Profiled over known time, with events", str(ratios))
    assert ratios == pytest.approx({**dict.fromkeys(CYCLES, 1), "on_train_batch_end": 0}, abs=0.1)


def test_the_hosts_clock_gives_them_all_to_the_hook_that_waits(record_property):
    ratios = profiled_over_known(cuda_events=False)
    record_property("Profiled over known time, without events", str(ratios))
    assert ratios == pytest.approx({**dict.fromkeys(CYCLES, 0), "on_train_batch_end": 1}, abs=0.1)
