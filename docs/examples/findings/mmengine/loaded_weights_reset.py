"""After `val` has loaded `load_from`, `train` initialises the weights anew, and does not load them again."""

import os
import tempfile
import uuid
from unittest.mock import patch

import torch
from mmengine.model import BaseModel
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement


class Model(BaseModel):
    def __init__(self):
        super().__init__(init_cfg={"type": "Constant", "val": 0, "layer": "Model"})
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


def weight_after_an_epoch(folder, *, validates_first):
    run = runner(folder, 1, load_from=f"{folder}/trained.pth")
    if validates_first:
        run.val()
    return run.train().weight.item()


with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):
    torch.save({"weight": torch.tensor([10.0])}, f"{folder}/trained.pth")
    direct, validated = (weight_after_an_epoch(folder, validates_first=each) for each in (False, True))

print(f"expected the weight {direct}, seen {validated}")
assert (direct, validated) == (11.0, 1.0)
