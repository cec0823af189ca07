"""No failure leaves a rank waiting. The ranks here stay alive afterwards, so no exit sets the others free."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from reference_trainer._distributed import watch
from reference_trainer.callbacks import ModelCheckpoint
from tests.distributed.forks import HANG, caught, ddp, on_ranks, rank
from tests.programs import Regression, loader, weights
from tests.trainer.helpers import module


def fail_on(failing):
    def hook(self, *args):
        if rank() == failing:
            raise ValueError("planted")

    return hook


def test_the_others_get_the_original_error_and_its_rank_and_the_trainer_works_again():
    hooks = ("setup", "on_before_backward", "on_train_batch_end", "on_validation_epoch_end", "teardown")

    def work():
        errors = [
            caught(ddp().fit, module(**{hook: fail_on(index % 2)}), loader(), loader())
            for index, hook in enumerate(hooks)
        ]
        ddp().fit(model := Regression(), loader())
        return errors, weights(model)

    results = on_ranks(work)
    assert results[0][1] == results[1][1] != weights(Regression())
    for index in range(len(hooks)):
        own, other = results[index % 2][0][index], results[1 - index % 2][0][index]
        assert own.startswith(f"ValueError: planted\nRaised on rank {index % 2} of 2.")
        assert f"Rank {index % 2} of 2 failed first" in other
        assert "ValueError: planted" in other


@pytest.mark.parametrize("failing", [0, 1])
def test_saving_on_an_exception_runs_no_collective(failing):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 2:
            fail_on(failing)(self)

    def teardown(self, stage):
        self.trainer.strategy.barrier()
        self.has_group = dist.is_initialized()

    def work():
        model = module(on_train_batch_start=on_train_batch_start, teardown=teardown)
        saver = ModelCheckpoint("saved", save_on_exception=True)
        error = caught(ddp(callbacks=saver, enable_checkpointing=True).fit, model, loader(8))
        assert "Cleaning up failed" not in error
        assert not model.has_group
        resumed = ddp()
        with pytest.warns(UserWarning, match="after a failure"):
            resumed.fit(Regression(), loader(8), ckpt_path="saved/epoch=0-step=2.ckpt")
        return resumed.global_step

    assert on_ranks(work) == [4, 4]


def test_ranks_that_go_different_ways_get_an_error():
    def saves_alone(self):
        if self.trainer.is_global_zero:
            self.trainer.save_checkpoint("alone.ckpt")

    def work():
        skipping = module(training_step=lambda self, batch: None if rank() else self.loss(batch))
        models = (module(on_train_epoch_end=saves_alone), skipping)
        errors = [caught(ddp().fit, model, loader()) for model in models]
        (fitted := ddp()).fit(Regression(), loader())
        Path("file").touch()
        return *errors, caught(fitted.save_checkpoint, "file/inside.ckpt")

    for alone, skipped, unwritable in on_ranks(work):
        assert "Rank 0 has come to `save_checkpoint`, but rank 1 to" in alone
        assert "returns `None` on only some ranks" in skipped
        assert "file" in unwritable.partition("Error")[2] + unwritable.partition("Exception")[2]


def test_a_killed_rank_is_noticed():
    def die(self, *args):
        if rank():
            os.kill(os.getpid(), signal.SIGKILL)

    error, status = on_ranks(lambda: caught(ddp().fit, module(on_before_backward=die), loader()), dying=[1])
    assert status == -signal.SIGKILL
    assert "Rank 0 has lost another rank" in error


def test_a_rank_that_does_not_notice_is_ended(capfd):
    def training_step(self, batch):
        fail_on(1)(self)
        watch.GRACE = 0.1
        time.sleep(2 * HANG)

    status, _ = on_ranks(lambda: caught(ddp().fit, module(training_step=training_step), [torch.ones(1)]), dying=[0])
    assert status == 1
    assert "Rank 1 of 2 failed first" in capfd.readouterr().err
