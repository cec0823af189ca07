"""A small network that can be sharded in every way, and the runs that tests compare."""

import os
import warnings
from functools import partial

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import reference_trainer as L
from reference_trainer._base.shards import whole
from reference_trainer.strategies import FSDPStrategy, ModelParallelStrategy
from tests.programs import trainer

SAMPLES = 12
"""In each step, over all ranks."""


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(5, 8)
        self.down = nn.Linear(8, 5)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Network(L.Module):
    """`first` and `head` are in no block, and `head` has fewer rows than there are ranks. FSDP cannot shard `scale`."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first = nn.Linear(3, 5)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(5, 1)
        self.scale = nn.Parameter(torch.tensor(1.5))

    def configure_model(self):
        if self.device_mesh is None or hasattr(self.blocks[0].up.weight, "device_mesh"):
            return
        data, tensor = self.device_mesh["data_parallel"], self.device_mesh["tensor_parallel"]
        for block in self.blocks:
            if tensor.size() > 1:
                parallelize_module(block, tensor, {"up": ColwiseParallel(), "down": RowwiseParallel()})
            if data.size() > 1 or tensor.size() == 1:
                fully_shard(block, mesh=data)

    def forward(self, x):
        return self.head(self.blocks(self.first(x))) * self.scale

    def loss(self, batch):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True, batch_size=len(batch[0]))

    def train_dataloader(self):
        return self.own_batches(5)

    def val_dataloader(self):
        return self.own_batches(2, seed=1)

    def own_batches(self, count, seed=0):
        """This rank's samples of batches that are the same for any number of ranks."""
        share = self.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        drawn = torch.randn(count, SAMPLES, 4, generator=torch.Generator().manual_seed(seed))
        return Batches(batch[share["rank"] :: share["num_replicas"]].split([3, 1], dim=1) for batch in drawn)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.02, eps=1e-3)


class Batches:
    def __init__(self, batches):
        self.batches = list(batches)

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


fsdp = partial(FSDPStrategy, auto_wrap_policy={Block})
by_data = partial(ModelParallelStrategy, tensor_parallel_size=1)
by_tensor = partial(ModelParallelStrategy, tensor_parallel_size=2)


def sharded(strategy, **flags):
    warnings.filterwarnings("error", "Resuming")
    flags = {"devices": int(os.environ["WORLD_SIZE"]), "max_epochs": 2, **flags}
    return trainer(strategy=strategy, **flags)


def alone(**flags):
    return trainer(**{"max_epochs": 2, **flags})


def fitted(running, model, **arguments):
    running.fit(model, **arguments)
    return whole_weights(model)


def whole_weights(model):
    return {name: whole(tensor).cpu().clone() for name, tensor in model.state_dict().items()}


def assert_close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def assert_equal(found, expected):
    assert_close(found, expected, tolerance=0)
