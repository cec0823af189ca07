"""A runner cannot resume from its own checkpoint, since `torch.load` now takes only plain types by default."""

import pickle
import tempfile
import uuid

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


with tempfile.TemporaryDirectory() as folder:
    runner(folder, 1).train()
    try:
        runner(folder, 2, resume=True).train()
        seen = "a resumed run"
    except pickle.UnpicklingError:
        seen = "UnpicklingError"

print(f"expected a resumed run, seen {seen}")
assert seen == "UnpicklingError"
