"""A subclass of `TypeError` that a hook raises reaches the caller as a plain `TypeError`, without its traceback."""

import tempfile
import uuid

import torch
from mmengine.hooks import Hook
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


class BadBatch(TypeError):
    pass


class Failing(Hook):
    def before_train_epoch(self, runner):
        raise BadBatch("a bug")


with tempfile.TemporaryDirectory() as folder:
    try:
        runner(folder, 1, custom_hooks=[Failing()]).train()
    except TypeError as error:
        seen = type(error).__name__

print(f"expected BadBatch, seen {seen}")
assert seen == "TypeError"
