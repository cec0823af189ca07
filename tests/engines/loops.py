"""One training loop under each engine. `python -m tests.engines.loops ENGINE MISTAKE...` watches it with each.

Run it with `torchrun`. The first rank writes what was found to `found.json`.
"""

import copy
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import conformance

WINDOW = 2
"""Backward passes for each update."""


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(8, 16)
        self.down = nn.Linear(16, 8)
        self.drop = nn.Dropout(0.1)

    def forward(self, x):
        return x + self.drop(self.down(self.up(x).relu()))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = Block()
        self.second = Block()
        self.norm = nn.LayerNorm(8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.norm(self.second(self.first(x))))


@dataclass
class Plain:
    """The parts of a loop that an engine may do in its own way."""

    model: nn.Module
    leaves_out_head: bool
    dtype = torch.float32
    data_ranks = None

    def __post_init__(self):
        self.net = self.model
        self.set_up()

    def set_up(self):
        self.optimizer = self.make_optimizer()

    def make_optimizer(self):
        named = self.model.named_parameters()
        return torch.optim.AdamW([one for name, one in named if not (self.leaves_out_head and "head" in name)], 1e-2)

    def loader(self, data, *, is_divided):
        rank, ranks = self.data_ranks or (dist.get_rank(), dist.get_world_size())
        return DataLoader(data, 4, sampler=DistributedSampler(data, ranks, rank, shuffle=False) if is_divided else None)

    def backward(self, loss_of, *, is_last):
        loss_of().backward()

    def step(self, *, is_last):
        if is_last:
            self.optimizer.step()

    def zero_grad(self):
        self.optimizer.zero_grad()


class Fsdp1(Plain):
    keeps_parameters = False

    def set_up(self):
        self.model = FullyShardedDataParallel(
            self.model,
            auto_wrap_policy=ModuleWrapPolicy([Block]),
            device_id=torch.device("cpu"),
            use_orig_params=self.keeps_parameters,
        )
        super().set_up()

    def backward(self, loss_of, *, is_last):
        if is_last:
            loss_of().backward()
        else:
            with self.model.no_sync():
                loss_of().backward()


class Fsdp1OriginalParameters(Fsdp1):
    keeps_parameters = True


class Fsdp2(Plain):
    def set_up(self):
        self.shard(init_device_mesh("cpu", (dist.get_world_size(),)))

    def shard(self, mesh):
        for module in (self.model.first, self.model.second, self.model):
            fully_shard(module, mesh=mesh)
        super().set_up()

    def backward(self, loss_of, *, is_last):
        self.model.set_requires_gradient_sync(is_last)
        self.model.set_reshard_after_backward(is_last)
        loss_of().backward()


def split_layers(model, mesh):
    for block in (model.first, model.second):
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


class TensorParallel(Plain):
    data_ranks = (0, 1)

    def set_up(self):
        split_layers(self.model, init_device_mesh("cpu", (dist.get_world_size(),)))
        super().set_up()


class Fsdp2AndTensorParallel(Fsdp2):
    def set_up(self):
        mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
        self.data_ranks = mesh["dp"].get_local_rank(), mesh["dp"].size()
        split_layers(self.model, mesh["tp"])
        self.shard(mesh["dp"])


class Accelerate(Plain):
    def set_up(self):
        import accelerate

        self.accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=WINDOW)
        self.model, self.optimizer = self.accelerator.prepare(self.model, self.make_optimizer())

    def loader(self, data, *, is_divided):
        return self.accelerator.prepare(DataLoader(data, 4)) if is_divided else DataLoader(data, 4)

    def backward(self, loss_of, *, is_last):
        with self.accelerator.accumulate(self.model):
            self.accelerator.backward(loss_of())

    def step(self, *, is_last):
        self.optimizer.step()  # It waits for the window's end by itself.


class MasterWeights(Plain):
    dtype = torch.bfloat16

    def set_up(self):
        self.masters = copy.deepcopy(self.model)
        self.model = nn.parallel.DistributedDataParallel(self.model.bfloat16())
        self.optimizer = torch.optim.AdamW(self.masters.parameters(), 1e-2)

    def step(self, *, is_last):
        pairs = list(zip(self.masters.parameters(), self.model.parameters(), strict=True))
        if is_last:
            for master, weight in pairs:
                master.grad = weight.grad.float()
            self.optimizer.step()
            for master, weight in pairs:
                weight.data.copy_(master.data)

    def zero_grad(self):
        self.model.zero_grad()


class Zero1(Plain):
    dtype = torch.bfloat16
    stage = 1

    def set_up(self):
        import deepspeed

        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It would call a compiler.
        config = {
            "train_micro_batch_size_per_gpu": 4,
            "gradient_accumulation_steps": WINDOW,
            "bf16": {"enabled": True},
            "zero_optimization": {"stage": self.stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
        }
        optimizer = self.make_optimizer()
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4)
        self.model = deepspeed.initialize(model=self.model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[
            0
        ]

    def backward(self, loss_of, *, is_last):
        self.model.backward(loss_of())

    def step(self, *, is_last):
        self.model.step()  # It waits for the window's end, and clears the gradients.

    def zero_grad(self):
        pass


class Zero2(Zero1):
    stage = 2


class Zero3(Zero1):
    stage = 3


def train(kind, mistake):
    """Return the losses of three epochs, each followed by a validation."""
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(48, 8), torch.randn(48, 2))
    engine = kind(Net(), leaves_out_head=mistake == "stray")
    model = engine.model
    loader = engine.loader(data, is_divided=mistake != "same_data")
    held_out = DataLoader(TensorDataset(torch.randn(8, 8)), 4)
    losses = []

    def loss_of():
        loss = (model(x.to(engine.dtype)).float() - y).square().mean()
        losses.append(loss.item())
        return loss

    for epoch in range(3):
        if mistake != "no_train" or not epoch:
            model.train()
        if mistake == "part_in_eval":
            engine.net.second.eval()
        for index, (x, y) in enumerate(loader):  # noqa: B007 (`loss_of` reads them)
            is_last = (index + 1) % WINDOW == 0
            engine.backward(loss_of, is_last=is_last)
            if mistake != "no_step":
                engine.step(is_last=is_last)
            if is_last and mistake != "no_zero_grad":
                engine.zero_grad()
        model.eval()
        with torch.no_grad():
            for (batch,) in held_out:
                model(batch.to(engine.dtype))
    return losses


def watch(kind, mistake):
    with conformance.watch(quiet=True) as watched:
        losses = train(kind, mistake)
    return {
        "results": {result.id: [result.status, result.message] for result in watched.report.results},
        "optimizer_seconds": watched.profile.split()["optimizer"],
        "is_as_alone": mistake != "none" or losses == train(kind, mistake),
    }


def main(name, *mistakes):
    dist.init_process_group("gloo")
    found = {mistake: watch(globals()[name], mistake) for mistake in mistakes}
    if dist.get_rank() == 0:
        Path("found.json").write_text(json.dumps(found))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
