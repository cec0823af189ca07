"""`save_checkpoint`, in a validation hook or after `train`, counts an epoch too many, which resuming skips."""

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
        return {"loss": -self.weight.sum()}  # Each update adds 1 to the weight.


def runner(folder, epochs, **options):
    loader = torch.utils.data.DataLoader([{"value": 0}])
    return Runner(
        Model(),
        folder,
        train_dataloader=loader,
        train_cfg={"by_epoch": True, "max_epochs": epochs},
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 1.0}},
        experiment_name=uuid.uuid4().hex,  # Loggers are global, by name.
        log_level="ERROR",
        **options,
    )


with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):
    first = runner(folder, 1)
    first.train()
    first.save_checkpoint(folder, "saved.pth")
    updates = runner(folder, 3, load_from=f"{folder}/saved.pth", resume=True).train().weight.item()

print(f"expected 3 epochs in all, seen {updates:.0f}")
assert updates == 2
