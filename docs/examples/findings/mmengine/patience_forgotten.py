"""A checkpoint leaves out the best score and the count of `EarlyStoppingHook`."""

import os
import tempfile
import uuid
from unittest.mock import patch

import torch
from mmengine.hooks import EarlyStoppingHook
from mmengine.model import BaseModel
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement


class Model(BaseModel):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, value, mode):
        if mode == "loss":
            return {"loss": -self.weight.sum()}  # Each update adds 1 to the weight.
        return [{}, BaseDataElement(loss={"loss": self.weight.sum()})]


def runner(folder, epochs, **options):
    loader = torch.utils.data.DataLoader([{"value": 0}])
    return Runner(
        Model(),
        folder,
        train_dataloader=loader,
        train_cfg={"by_epoch": True, "max_epochs": epochs},
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 1.0}},
        val_dataloader=loader,
        val_cfg={},
        val_evaluator=[],
        experiment_name=uuid.uuid4().hex,  # Loggers are global, by name.
        log_level="ERROR",
        **options,
    )


def epochs_trained(*epochs_of_each_job):
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):
        for epochs in epochs_of_each_job:
            run = runner(folder, epochs, resume=True, custom_hooks=[EarlyStoppingHook("loss", patience=3)])
            run.train()
    return run.epoch


whole, resumed = epochs_trained(10), epochs_trained(3, 10)
print(f"expected a stop after {whole} epochs, seen {resumed}")
assert (whole, resumed) == (4, 7)
