"""After a stop request, a second `train` silently does nothing, although epochs are left."""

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


class StoppingOnce(Hook):
    def after_train_epoch(self, runner):
        if runner.epoch == 0:
            runner.train_loop.stop_training = True  # As `EarlyStoppingHook` does.


with tempfile.TemporaryDirectory() as folder:
    run = runner(folder, 3, custom_hooks=[StoppingOnce()])
    run.train()
    run.train()

print(f"after a second train(): expected 3 epochs, seen {run.epoch}")
assert run.epoch == 1
