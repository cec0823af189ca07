"""The same trace, counters, metrics and bit-equal weights as Lightning, over combinations of flags."""

import random

import pytest
import torch

from tests.differential.harness import assert_same
from tests.programs import loader

CHOICES = {
    "max_epochs": [1, 2, 3],
    "max_steps": [-1, -1, 1, 3, 5, 7],
    "accumulate_grad_batches": [1, 1, 2, 3],
    "limit_train_batches": [None, None, 3, 5, 9, 0.7],
    "limit_val_batches": [None, None, 0, 1, 0.7],
    "val_check_interval": [None, None, 1, 2, 3, 0.5],
    "check_val_every_n_epoch": [1, 1, 2],
    "num_sanity_val_steps": [None, 0, 1, -1],
    "gradient_clip_val": [None, 0.05],
    "gradient_clip_algorithm": [None, "value"],
    "log_every_n_steps": [1, 2],
}

NAMED = [
    {},
    {"fast_dev_run": True},
    {"fast_dev_run": 3},
    {"max_epochs": 0},
    {"max_steps": 0},
    {"max_steps": 7},
    {"max_epochs": -1, "max_steps": 6},
    {"limit_train_batches": 0},
    {"max_epochs": 3, "val_check_interval": 7, "check_val_every_n_epoch": None},
    {"max_epochs": 2, "check_val_every_n_epoch": None},
    {"max_epochs": 2, "accumulate_grad_batches": 7},
    {"precision": "64-true"},
    {"precision": "bf16-true"},
    {"precision": "bf16-mixed", "gradient_clip_val": 0.1},
]


def drawn(seed):
    generator = random.Random(seed)
    return {name: generator.choice(values) for name, values in CHOICES.items()}


def training_step(self, batch, batch_idx):
    loss = self.loss(batch)
    self.log("loss", loss.float(), on_epoch=True)
    return loss


def configure_optimizers(self):
    optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
    by_step = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": "step"}
    by_epoch = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), "frequency": 2}
    return [optimizer], [by_step, by_epoch]


def fit(flags, train, val):
    def program(run):
        model = run.module(dropout=0.3, training_step=training_step, configure_optimizers=configure_optimizers)
        logger = False if "fast_dev_run" in flags else run.logger()
        run.trainer(**flags, logger=logger).fit(model, train(), val())

    assert_same(program)


@pytest.mark.parametrize("flags", NAMED, ids=str)
def test_named_flags(flags):
    fit(flags, lambda: loader(5, shuffle=True, short_last=True), lambda: loader(3, seed=1))


@pytest.mark.parametrize("seed", range(120))
def test_drawn_flags(seed):
    def val():
        return [loader(3, seed=1), loader(2, seed=2, shuffle=True)] if seed % 3 == 0 else loader(3, seed=1)

    fit(drawn(seed), lambda: loader(5, shuffle=True, short_last=True), val)


@pytest.mark.parametrize(
    "flags",
    [
        {"max_epochs": 2},
        {"max_epochs": 2, "accumulate_grad_batches": 2},
        {"max_epochs": 2, "val_check_interval": 2},
        {"max_epochs": 2, "limit_train_batches": 3, "limit_val_batches": 2},
        {"max_steps": 7},
    ],
    ids=str,
)
def test_unsized_loaders(flags):
    fit(flags, lambda: loader(5, sized=False), lambda: loader(3, sized=False, seed=1))
