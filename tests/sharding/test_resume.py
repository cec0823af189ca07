"""Going on from a sharded run's checkpoint: on as many ranks, on others, and without any."""

import os
import signal
import warnings
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils.data import DataLoader

import reference_trainer as L
from reference_trainer._base.shards import is_sharded, local_part, whole
from reference_trainer.callbacks import ModelCheckpoint
from reference_trainer.plugins import AsyncCheckpointIO
from reference_trainer.utilities import consolidate_checkpoint
from tests.distributed.forks import caught, on_ranks, rank
from tests.programs import trainer
from tests.sharding.programs import (
    Network,
    alone,
    assert_close,
    assert_equal,
    by_data,
    by_tensor,
    fitted,
    fsdp,
    sharded,
    whole_weights,
)
from tests.sharding.test_training import Adversarial
from tests.trainer.noisy import Samples, draw


class Noisy(Network):
    """Everything in it draws random numbers or differs between ranks, and a hook keeps sharded state of its own."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(self.first, nn.BatchNorm1d(5), nn.Dropout(0.3))
        self.average = None
        self.events = []

    def train_dataloader(self):
        shares = self.trainer.distributed_sampler_kwargs["num_replicas"]
        return DataLoader(Samples(8 * shares), batch_size=2, shuffle=True)

    def training_step(self, batch, batch_idx):
        self.events.append((batch[0].tolist(), draw(), self.first[1].running_mean.tolist()))
        return self.loss(batch)

    def on_before_optimizer_step(self, optimizer):
        weight = self.blocks[0].up.weight.detach()
        self.average = weight.clone() if self.average is None else self.average.lerp(weight, 0.5)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["average"] = self.average

    def on_load_checkpoint(self, checkpoint):
        self.average = checkpoint["average"]

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": "step"}]


class SavingAfter(L.Callback):
    def __init__(self, *batches):
        self.batches = batches
        self.count = 0

    def on_train_batch_end(self, trainer, *arguments):
        self.count += 1
        if self.count in self.batches:
            trainer.save_checkpoint(f"{self.count}.ckpt")


BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
RESUMED = {
    "fsdp, one file": (fsdp, 2, {}),
    "fsdp, in the background": (lambda: fsdp(state_dict_type="sharded"), 2, {"plugins": AsyncCheckpointIO()}),
    "fsdp, exchanging in another dtype": (lambda: fsdp(mixed_precision=BF16), 2, {}),
    "by data": (by_data, 3, {}),
    "by both": (by_tensor, 4, {}),
}


@pytest.mark.parametrize("case", RESUMED)
def test_resuming_on_as_many_ranks_is_bit_exact(case):
    strategy, size, flags = RESUMED[case]
    batches = (1, 2, 4)  # Inside a window, at its end, and after an epoch's last batch.

    def run(seed, **arguments):
        model = Noisy()
        if "dtype" in case:
            model.first[1] = nn.Identity()
            model.first[1].running_mean = torch.zeros(())
        L.seed_everything(seed, verbose=False)
        savers = [] if arguments else [SavingAfter(*batches)]
        running = sharded(strategy(), accumulate_grad_batches=2, callbacks=savers, **flags)
        return fitted(running, model, **arguments), whole(model.average), model.events

    def work():
        return run(rank()), [run(10 + rank(), ckpt_path=f"{batch}.ckpt") for batch in batches]

    for (weights, average, events), resumed in on_ranks(work, size):
        for batch, found in zip(batches, resumed, strict=True):
            assert found[2] == events[batch:]
            assert_equal(found[:2], (weights, average))


def test_gradients_come_back_for_a_manual_step_and_in_another_strategy():
    class Accumulating(Adversarial):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            for optimizer in self.optimizers() if batch_idx % 2 else ():
                optimizer.step()
                optimizer.zero_grad()

    def passed_on(strategy, after, **arguments):
        running = sharded(strategy, max_epochs=1, accumulate_grad_batches=5, callbacks=SavingAfter(after))
        return fitted(running, Network(), **arguments)

    def work():
        whole_run = fitted(sharded(fsdp(state_dict_type="sharded"), callbacks=SavingAfter(3)), Accumulating())
        manual = whole_run, fitted(sharded(fsdp()), Accumulating(), ckpt_path="3.ckpt")
        under_ddp = passed_on("ddp", 2)
        by_way_of_shards = passed_on(by_data(), 1, ckpt_path="2.ckpt")
        return manual, under_ddp, by_way_of_shards, passed_on("ddp", 0, ckpt_path="1.ckpt")

    manual, expected, *found = on_ranks(work)[1]
    assert_equal(*manual)
    assert_close(found, [expected] * 2)


def first_epoch(strategy, name):
    (running := sharded(strategy(), max_epochs=1)).fit(Network())
    running.save_checkpoint(name)


def second_epoch(strategy, name):
    running = sharded(strategy())
    warnings.filterwarnings("ignore", "Resuming")
    with running.init_module(empty_init=True):
        model = Network(seed=5)

    def require_no_second_copy(layer, saved, prefix, *rest):
        assert local_part(saved[f"{prefix}weight"]).data_ptr() == local_part(layer.weight).data_ptr()

    model.blocks[0].up.register_load_state_dict_pre_hook(require_no_second_copy)
    return fitted(running, model, ckpt_path=name)


@pytest.mark.filterwarnings("ignore:Resuming")
def test_weights_and_optimizer_state_are_whole_in_any_other_layout(capsys):
    expected = fitted(alone(), Network())
    (running := alone(max_epochs=1)).fit(Network())
    running.save_checkpoint("alone.ckpt")
    on_ranks(lambda: first_epoch(by_tensor, "four.ckpt"), 4)
    consolidate_checkpoint.main(["four.ckpt"])
    assert capsys.readouterr().out == "Wrote four.ckpt.consolidated\n"

    names = ("four.ckpt", "four.ckpt.consolidated", "alone.ckpt")
    found = on_ranks(lambda: [second_epoch(fsdp, name) for name in names], 3)[2]
    found += on_ranks(lambda: [second_epoch(by_tensor, name) for name in names], 2)[1]
    found += [fitted(alone(), Network(seed=5), ckpt_path=name) for name in names]
    assert_close(found, [expected] * 9)

    after_one = whole_weights(running.lightning_module)
    assert_close(whole_weights(Network.load_from_checkpoint("four.ckpt")), after_one)

    class OnLightning(pl.LightningModule):
        train_dataloader, own_batches = Network.train_dataloader, Network.own_batches
        forward, loss, training_step = Network.forward, Network.loss, Network.training_step
        configure_optimizers = Network.configure_optimizers

        def __init__(self):
            super().__init__()
            twin = Network(seed=5)
            self.scale = twin.scale
            self.first, self.blocks, self.head = twin.first, twin.blocks, twin.head

    assert_close(whole_weights(OnLightning.load_from_checkpoint("four.ckpt.consolidated")), after_one)
    assert_close(fitted(trainer(pl, max_epochs=2), OnLightning(), ckpt_path="four.ckpt.consolidated"), expected)


def test_a_hook_gets_sharded_tensors_and_may_rename_them():
    class Renaming(Network):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = {f"old.{name}": value for name, value in checkpoint["state_dict"].items()}

        def on_load_checkpoint(self, checkpoint):
            self.was_sharded = is_sharded(checkpoint["state_dict"]["old.blocks.0.up.weight"])
            checkpoint["state_dict"] = {name[4:]: value * 2 for name, value in checkpoint["state_dict"].items()}

    def work():
        weights = fitted(running := sharded(by_tensor(), max_epochs=1), Renaming())
        running.save_checkpoint("renamed.ckpt")
        sharded(fsdp()).validate(model := Renaming(), ckpt_path="renamed.ckpt", verbose=False)
        return model.was_sharded, whole_weights(model), {name: value * 2 for name, value in weights.items()}

    was_sharded, found, expected = on_ranks(work)[1]
    assert was_sharded
    assert_equal(found, expected)


def test_a_signal_to_one_rank_saves_all_and_the_next_start_goes_on():
    class Signalled(Noisy):
        def on_train_batch_start(self, batch, batch_idx):
            if (self.global_rank, self.current_epoch, batch_idx) == (1, 1, 2):
                os.kill(os.getpid(), signal.SIGTERM)

    def start(model, folder):
        L.seed_everything(rank(), verbose=False)
        saver = ModelCheckpoint(folder)
        running = sharded(by_data(), accumulate_grad_batches=2, callbacks=saver, enable_checkpointing=True)
        return fitted(running, model, ckpt_path="last")

    class Quiet(Signalled):
        def on_train_batch_start(self, batch, batch_idx):
            pass

    def work():
        return caught(start, Signalled(), "job"), start(Quiet(), "job"), start(Quiet(), "whole")

    for ending, found, expected in on_ranks(work):
        assert "143" in ending or "SIGTERM" in ending
        assert_equal(found, expected)
    assert sorted(os.listdir("job")) == sorted(os.listdir("whole")) == ["epoch=1-step=4.ckpt", "last.ckpt"]
    assert Path("job/last.ckpt").is_dir()
