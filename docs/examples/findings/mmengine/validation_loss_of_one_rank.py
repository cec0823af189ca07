"""On two ranks, the validation loss is that of one rank's share of the data."""

import multiprocessing
import tempfile
import uuid

import torch
from mmengine.dataset import DefaultSampler
from mmengine.model import BaseModel, MMDistributedDataParallel
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement


class Model(BaseModel):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, value, mode):
        return [{}, BaseDataElement(loss={"loss": value.mean()})]


def validate(rank, folder, results):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    samples = [{"value": 0.0}, {"value": 2.0}]
    loader = torch.utils.data.DataLoader(samples, sampler=DefaultSampler(samples, shuffle=False))
    options = {"val_dataloader": loader, "val_cfg": {}, "val_evaluator": [], "launcher": "pytorch"}
    model = MMDistributedDataParallel(module=Model())
    loss = Runner(model, folder, experiment_name=uuid.uuid4().hex, log_level="ERROR", **options).val()["loss"]
    if rank == 0:
        results.put(float(loss))


context = multiprocessing.get_context("fork")
results = context.Queue()
with tempfile.TemporaryDirectory() as folder:
    ranks = [context.Process(target=validate, args=(rank, folder, results), daemon=True) for rank in range(2)]
    for each in ranks:
        each.start()
    loss = results.get(timeout=60)
    for each in ranks:
        each.join()

print(f"the mean of 0 and 2 on two ranks: expected 1.0, seen {loss}")
assert loss == 0.0
