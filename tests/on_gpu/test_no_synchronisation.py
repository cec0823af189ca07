"""Between the rows that loggers get, the host runs ahead of the card.

A long kernel is queued, and has to be still running some steps later. That shows a wait of any kind. torch's sync debug
mode misses `torch.cuda.synchronize` and events, but it is on too, since it shows where the other waits are.
"""

import pytest
import torch
from torch.utils.data import DataLoader

import conformance
from reference_trainer import Callback
from tests.on_gpu.helpers import Rows
from tests.programs import Regression, loader, trainer, with_hooks
from tests.trainer.simulated_gpu import needs_cuda

pytestmark = needs_cuda

CYCLES = 2 * 10**9
FIRST, LAST = 2, 5
"""Few steps, since the host also waits once it has queued about a thousand kernels and events."""


@pytest.fixture(autouse=True)
def _debug_mode_off_afterwards():
    yield
    torch.cuda.set_sync_debug_mode("default")


class Logging(Regression):
    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("mean", loss, on_step=True, on_epoch=True, prog_bar=True)
        self.log("most", loss, on_step=False, on_epoch=True, reduce_fx="max")
        self.log_dict({"number": 1.5, "count": (batch[1] > 0).sum()}, on_step=False, on_epoch=True, reduce_fx="sum")
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def on_train_batch_end(self, *args):
        assert self.trainer.callback_metrics["mean"].is_cuda


class LongKernel(Callback):
    is_still_running = None

    def begin(self, trainer, module, batch, batch_idx, dataloader_idx=0):
        if batch_idx == FIRST:
            torch.cuda._sleep(CYCLES)
            self.end = torch.cuda.Event()
            self.end.record()
            torch.cuda.set_sync_debug_mode("error")
        elif batch_idx == LAST + 1:
            torch.cuda.set_sync_debug_mode("default")
            self.is_still_running = not self.end.query()

    on_train_batch_start = on_validation_batch_start = begin

    def on_exception(self, *args):
        torch.cuda.set_sync_debug_mode("default")  # The module is about to be copied to the host.


def pinned():
    """A copy from other memory may wait for the card."""
    batches = [tuple(each.pin_memory() for each in batch) for batch in loader(LAST + 3)]
    return DataLoader(batches, batch_size=None)


def runs_ahead(kind=Logging, entry_point="fit", **flags):
    kernel = LongKernel()
    for callbacks in ([], [kernel]):  # CUDA loads a kernel when it is first used, which can wait for the card.
        running = trainer(accelerator="cuda", logger=Rows(), log_every_n_steps=100, callbacks=callbacks, **flags)
        getattr(running, entry_point)(kind(), pinned())
    assert kernel.is_still_running is not None
    return kernel.is_still_running


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"entry_point": "validate"},
        {"profiler": "simple"},
        {"overlap_transfer": True},
        {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5},
        {"precision": "bf16-mixed"},
    ],
    ids=str,
)
def test_steps_that_log_do_not_wait(flags):
    assert runs_ahead(**flags)


def plain_loop_runs_ahead():
    for kernel in (None, LongKernel()):
        model = Regression().to("cuda")
        optimizer = model.configure_optimizers()
        for index, batch in enumerate(pinned()):
            if kernel:
                kernel.begin(None, model, batch, index)
            optimizer.zero_grad()
            model.loss([each.to("cuda", non_blocking=True) for each in batch]).backward()
            optimizer.step()
    return kernel.is_still_running


@pytest.mark.parametrize("program", [runs_ahead, plain_loop_runs_ahead], ids=["the trainer", "a plain loop"])
def test_watched_steps_do_not_wait(program):
    with conformance.watch(quiet=True) as watch:
        assert program()
    # The watcher reports its own errors and goes on, also those that the debug mode raises.
    assert [each.message for each in watch.report.results if each.status == "error"] == []
    assert any(each.status == "pass" for each in watch.report.results)
    assert watch.profile.clock == "cuda"


def test_a_wait_for_an_event_would_show():
    def on_after_backward(self):
        torch.cuda.current_stream().record_event().synchronize()

    assert not runs_ahead(with_hooks(Logging, on_after_backward=on_after_backward))


def test_reading_a_value_would_show():
    with pytest.raises(RuntimeError, match="called a synchronizing"):
        runs_ahead(with_hooks(Logging, on_before_backward=lambda self, loss: loss.item()))
