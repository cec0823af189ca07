"""The validation loss is the mean of the batches' means, so a short last batch counts as a whole one."""

import tempfile
import uuid

import torch
from mmengine.model import BaseModel
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement


class Model(BaseModel):
    def forward(self, value, mode):
        return [*({} for _ in value), BaseDataElement(loss={"loss": value.mean()})]


loader = torch.utils.data.DataLoader([{"value": value} for value in (0.0, 0.0, 3.0)], batch_size=2)
with tempfile.TemporaryDirectory() as folder:
    validation = {"val_dataloader": loader, "val_cfg": {}, "val_evaluator": []}
    loss = Runner(Model(), folder, experiment_name=uuid.uuid4().hex, log_level="ERROR", **validation).val()["loss"]

print(f"the mean of 0, 0 and 3: expected 1.0, seen {loss}")
assert loss == 1.5
