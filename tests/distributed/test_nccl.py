"""Failures where collectives do not block the host. A stand-in plays NCCL."""

import time

import pytest
import torch
import torch.distributed as dist

from reference_trainer._distributed import watch
from tests.distributed.forks import HANG, caught, ddp, on_ranks, rank
from tests.distributed.simulated_nccl import SimulatedNccl
from tests.programs import loader
from tests.trainer.helpers import module


def fit(nccl, flags=None, **methods):
    """What it raises, after which step. Like a real one, the module leaves the device only when that is idle."""
    fitted = ddp(callbacks=nccl, **(flags or {}))
    error = caught(fitted.fit, module(cpu=lambda self: nccl.synchronize(), **methods), loader(12))
    return error, fitted.global_step


@pytest.mark.parametrize("own_group", [False, True])
@pytest.mark.parametrize("reads_device", [False, True])
def test_a_rank_that_fails_frees_itself_and_the_others(own_group, reads_device):
    def on_before_backward(self, loss):
        if rank() and self.global_step == 2:
            raise torch.OutOfMemoryError("planted")

    def work():
        if own_group:
            dist.init_process_group("gloo")
        nccl = SimulatedNccl()
        reading = {"on_train_batch_end": lambda *args: nccl.synchronize()} if reads_device else {}
        return fit(nccl, on_before_backward=on_before_backward, **reading)[0], nccl.aborted.is_set()

    for error, aborted in on_ranks(work):
        assert "OutOfMemoryError: planted" in error
        assert aborted


def test_a_rank_whose_abort_gets_stuck_is_ended(capfd):
    def on_train_end(self):
        watch.GRACE = 0.5
        dist.ProcessGroup.abort = lambda _: time.sleep(2 * HANG)
        raise ValueError("planted")

    assert on_ranks(lambda: fit(SimulatedNccl(), on_train_end=on_train_end), dying=[0, 1]) == [1, 1]
    assert "ValueError: planted" in capfd.readouterr().err


def skipping(self, batch, batch_idx):
    return None if rank() == 1 and batch_idx == 3 else self.loss(batch)


def skipping_by_hand(self, batch, batch_idx):
    if (loss := skipping(self, batch, batch_idx)) is not None:
        self.manual_backward(loss)
    self.optimizers().step()


@pytest.mark.parametrize(
    ("size", "window", "methods"),
    [
        (2, 1, {"training_step": skipping}),
        (3, 1, {"training_step": skipping}),
        (2, 2, {"training_step": skipping}),
        (2, 1, {"training_step": skipping_by_hand, "automatic_optimization": False}),
    ],
    ids=["two ranks", "three ranks", "accumulation", "manual"],
)
def test_a_rank_that_skips_a_backward_pass_is_noticed_in_that_step(size, window, methods):
    results = on_ranks(lambda: fit(SimulatedNccl(), {"accumulate_grad_batches": window}, **methods), size)
    for error, steps in results:
        assert "returns `None` on only some ranks" in error
        assert steps <= 4 // window


def test_a_collective_on_one_rank_is_noticed():
    def work():
        nccl = SimulatedNccl()
        return fit(nccl, on_train_batch_end=lambda *args: rank() and nccl.all_reduce(torch.ones(1)))

    for error, steps in on_ranks(work):
        assert "Rank 1 has begun a collective that the others passed" in error
        assert steps == 1


def test_ranks_may_skip_together_or_inside_a_window():
    def training_step(self, batch, batch_idx):
        return None if batch_idx == 3 or (batch_idx, rank()) == (0, 1) else self.loss(batch)

    results = on_ranks(lambda: fit(SimulatedNccl(), {"accumulate_grad_batches": 2}, training_step=training_step))
    assert results == [("Nothing was raised.", 3)] * 2
