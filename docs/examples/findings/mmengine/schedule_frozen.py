"""Resumed with more epochs, a scheduler keeps the first run's `max_epochs` as its end, and never steps again."""

import os
import tempfile
import uuid
from unittest.mock import patch

import torch
from mmengine.model import BaseModel
from mmengine.runner import Runner


class Model(BaseModel):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, value, mode):
        return {"loss": self.weight.sum()}


def runner(folder, epochs, **options):
    return Runner(
        Model(),
        folder,
        train_dataloader=torch.utils.data.DataLoader([{"value": 0}] * 2),
        train_cfg={"by_epoch": True, "max_epochs": epochs},
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 1.0}},
        experiment_name=uuid.uuid4().hex,  # Loggers are global, by name.
        log_level="ERROR",
        **options,
    )


def last_rate(folder, epochs, **options):
    run = runner(folder, epochs, param_scheduler={"type": "ExponentialLR", "gamma": 0.5}, **options)
    run.train()
    return run.optim_wrapper.get_lr()["lr"][0]


with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):
    whole = last_rate(f"{folder}/whole", 4)
    last_rate(folder, 2)
    resumed = last_rate(folder, 4, resume=True)

print(f"the rate in the fourth epoch: expected {whole}, seen {resumed}")
assert (whole, resumed) == (0.125, 0.5)
