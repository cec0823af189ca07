"""On CUDA, queued work counts for the span that launched it."""

import copy
import functools

import pytest
import torch

from reference_trainer.profilers import PassThroughProfiler, SimpleProfiler, simple
from tests.programs import Regression, trainer
from tests.trainer.helpers import Sized, calls, module
from tests.trainer.simulated_gpu import SimulatedGpu, needs_cuda

STEP, BATCH_END = "[Module]Regression.training_step", "[Module]Regression.on_train_batch_end"


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimulatedGpu()
    monkeypatch.setattr(torch.cuda, "Event", gpu.Event)
    monkeypatch.setattr(torch.cuda, "current_stream", gpu.current_stream)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(simple, "perf_counter", lambda: gpu.now)
    return gpu


def on_cuda(profiler):
    """`profiler`, told that its run is on CUDA."""
    begin = functools.partial(type(profiler).begin_entry_point, profiler)
    profiler.begin_entry_point = lambda stage, folder, _, registry: begin(
        stage, folder, torch.device("cuda", 0), registry
    )
    return profiler


def fit(profiler, gpu, batches, **hooks):
    def training_step(self, batch):
        gpu.launch(2)
        return self.loss(batch)

    fitted = trainer(profiler=on_cuda(profiler))
    fitted.fit(module(training_step=training_step, **hooks), Sized(batches))
    return fitted


def busy_rows(profiler):
    return {row.name: row.self_time for row in profiler.rows() if row.self_time}


@pytest.mark.parametrize(("cuda_events", "charged"), [(True, {STEP: 40, BATCH_END: 20}), (False, {BATCH_END: 60})])
def test_time_goes_to_the_hook_that_launched_the_work_not_the_one_that_waits(gpu, cuda_events, charged):
    def wait_then_work(self, *args):
        gpu.now = gpu.main.free_at + 1

    fitted = fit(SimpleProfiler(cuda_events=cuda_events), gpu, 20, on_train_batch_end=wait_then_work)
    assert busy_rows(fitted.profiler) == charged
    assert fitted.profiler.snapshot().wall_time == gpu.now
    assert ("CUDA events" in fitted.profiler.summary()) == cuda_events


def test_the_host_waits_only_when_the_run_is_over(gpu):
    seen = []

    def look(self, *args):
        seen.append((gpu.now, list(self.trainer.profiler.current_actions)))

    fitted = fit(SimpleProfiler(), gpu, 20, on_train_batch_end=look)
    assert seen == [(0, ["[Trainer].fit", BATCH_END])] * 20
    assert (busy_rows(fitted.profiler), calls(fitted)[STEP], gpu.now) == ({STEP: 40}, 20, 40)


def test_events_are_reused(gpu):
    fit(SimpleProfiler(), gpu, 100, on_train_batch_end=lambda self, *args: setattr(gpu, "now", gpu.main.free_at))
    assert (gpu.waits, gpu.events < 400) == (0, True)  # The run has over 5,000 starts and stops.


def test_no_event_is_made_without_a_profiler(gpu):
    fit(PassThroughProfiler(), gpu, 3)
    assert (gpu.events, gpu.now, gpu.main.free_at) == (0, 0, 6)


def test_a_failed_device_leaves_its_error_and_a_report(gpu, capsys):
    def fail(self):
        gpu.broken = True
        raise RuntimeError("the first error")

    with pytest.raises(RuntimeError, match="the first error"):
        fit(profiler := SimpleProfiler(), gpu, 3, on_train_epoch_end=fail)
    assert {row.name: row.calls for row in profiler.rows()}[STEP] == 3
    assert profiler.current_actions == {}
    assert "[Trainer].fit" in capsys.readouterr().out


def test_reading_or_copying_during_the_run_sees_all_the_work_so_far(gpu):
    seen = []

    def look(self):
        seen.extend(map(busy_rows, (copy.deepcopy(self.trainer.profiler), self.trainer.profiler)))

    fit(SimpleProfiler(), gpu, 3, on_train_epoch_end=look)
    assert seen == [{STEP: 6}] * 2


@needs_cuda
def test_a_real_kernel_counts_for_the_step_that_launched_it():
    def training_step(self, batch):
        torch.cuda._sleep(10**9)
        return self.loss(batch)

    trainer(accelerator="cuda").fit(Regression(), Sized(1))  # Loads the kernels.
    fitted = trainer(accelerator="cuda", profiler="simple")
    fitted.fit(module(training_step=training_step, on_train_batch_end=lambda *args: torch.cuda.synchronize()), Sized(4))
    assert fitted.profiler.rows()[0].name == STEP
