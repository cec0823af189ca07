"""On two ranks, validation repeats samples to even out the shards, and the loss counts them twice."""

import multiprocessing
import os
import tempfile

import torch
from accelerate import Accelerator
from skorch import NeuralNet
from skorch.helper import predefined_split
from skorch.hf import AccelerateMixin
from skorch.history import DistributedHistory


class Net(AccelerateMixin, NeuralNet):
    pass


def mean_target(prediction, target):
    return prediction.sum() * 0 + target.mean()


def fit(rank, folder, results):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    history = DistributedHistory(store=torch.distributed.FileStore(f"{folder}/history", 2), rank=rank, world_size=2)
    samples = torch.utils.data.TensorDataset(torch.zeros(5, 1), torch.arange(5.0))
    options = {"batch_size": 1, "train_split": predefined_split(samples), "history": history, "verbose": 0}
    net = Net(torch.nn.Linear(1, 1), lambda: mean_target, accelerator=Accelerator(cpu=True), **options)
    loss = net.fit(samples, epochs=1).history[-1, "valid_loss"]
    if rank == 0:
        results.put(round(float(loss), 3))


context = multiprocessing.get_context("fork")
results = context.Queue()
with tempfile.TemporaryDirectory() as folder:
    ranks = [context.Process(target=fit, args=(rank, folder, results), daemon=True) for rank in range(2)]
    for each in ranks:
        each.start()
    loss = results.get(timeout=60)
    for each in ranks:
        each.join()

print(f"the mean of 0 to 4 on two ranks: expected 2.0, seen {loss}")
assert loss == 1.667
