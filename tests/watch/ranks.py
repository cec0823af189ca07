"""Programs for two ranks. `torchrun` runs this file, which watches each in turn and prints what failed."""

import json

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD
from torch.utils import data

from tests.watch.helpers import Stream, network, samples, step, watched, with_status

PROGRAMS = {}


def finds(*ids):
    return lambda program: PROGRAMS.setdefault(program.__name__, (program, list(ids)))[0]


def train(model, optimizer=None, loader=None):
    own_share = data.DataLoader(samples(), 2, sampler=data.DistributedSampler(range(16), shuffle=False))
    optimizer = optimizer or SGD(model.parameters(), 0.1)
    for x, y in own_share if loader is None else loader:
        step(model, optimizer, (x, y.float().reshape(-1, 1)))


@finds("effects/replicas_equal")
def a_head_is_outside_the_wrapper(model, rank):
    torch.manual_seed(rank)
    head = nn.Linear(1, 1)
    train(lambda x: head(model(x)), SGD([*model.parameters(), *head.parameters()], 0.1))


@finds("effects/replicas_equal")
def one_rank_lowers_its_rate_for_the_last_steps(model, rank):
    optimizer = SGD(model.parameters(), 0.1)
    for epoch in range(6):
        optimizer.param_groups[0]["lr"] = 0.01 if epoch == 5 and rank else 0.1
        train(model, optimizer)


@finds()
def one_rank_takes_averaged_weights_at_the_end(model, rank):
    train(model, optimizer := SGD(model.parameters(), 0.1))
    for each in optimizer.param_groups[0]["params"] if rank else ():
        each.data.mul_(0.5)


@finds("fetch/samples_once")
def augmented_data_is_not_divided(model, rank):
    torch.manual_seed(rank)
    rows = [(torch.randn(3), index * index % 37 % 3) for index in range(40)]
    train(model, loader=data.DataLoader(rows, 4, shuffle=True))


@finds()
def each_rank_takes_its_half_of_every_batch(model, rank):
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in data.DataLoader(samples(32), 4):
        step(model, optimizer, (x[rank::2], y[rank::2]))


def train_without_a_loader(model, first):
    optimizer = SGD(model.parameters(), 0.1)
    inputs = torch.randn(48, 2, 3, generator=torch.Generator().manual_seed(0))
    for x in inputs[first::2]:
        step(model, optimizer, (x, x[:, :1]))


@finds("a note of fetch/samples_once")
def every_rank_starts_its_stride_at_0(model, rank):
    train_without_a_loader(model, 0)


@finds()
def each_rank_starts_its_stride_at_its_number(model, rank):
    train_without_a_loader(model, rank)


@finds()
def accelerate_fetches_for_all_on_the_first_rank(model, rank):
    import accelerate

    loader = data.DataLoader(Stream(samples(32), shards=False), 2)
    train(model, loader=accelerate.Accelerator(cpu=True).prepare(loader))


def train_beside_a_frozen_projection(model, seed):
    torch.manual_seed(seed)
    projection = nn.Linear(3, 3).requires_grad_(False)
    optimizer = SGD(model.parameters(), 0.1)
    for _ in range(2):
        train(lambda x: model(projection(x)), optimizer)


@finds("a note of effects/replicas_equal")
def each_rank_has_a_frozen_part_of_its_own(model, rank):
    train_beside_a_frozen_projection(model, rank)


@finds()
def all_ranks_have_one_frozen_part(model, rank):
    train_beside_a_frozen_projection(model, 0)


def train_with_batch_statistics(*, shares, broadcasts=False):
    wrapper = DistributedDataParallel(nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1)), broadcast_buffers=shares)
    optimizer = SGD(wrapper.parameters(), 0.1)
    for _ in range(2):
        train(wrapper.train(), optimizer)
        for buffer in wrapper.buffers() if broadcasts else ():
            torch.distributed.broadcast(buffer, 0)
        with torch.no_grad():
            for x, _ in data.DataLoader(samples(seed=1), 8):
                wrapper.eval().module(x)


@finds("a note of effects/replicas_equal")
def each_rank_evaluates_with_its_own_statistics(model, rank):
    train_with_batch_statistics(shares=False)


@finds()
def statistics_are_broadcast_by_hand(model, rank):
    train_with_batch_statistics(shares=False, broadcasts=True)


@finds()
def the_wrapper_shares_the_statistics(model, rank):
    train_with_batch_statistics(shares=True)


def is_about_ranks(result):
    return "the same inputs" in result.message or (result.has_note and result.id == "effects/replicas_equal")


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    rank, failed = torch.distributed.get_rank(), {}
    for name, (program, _) in PROGRAMS.items():
        report = watched(program, DistributedDataParallel(network()), rank).report
        notes = [f"a note of {result.id}" for result in report.results if is_about_ranks(result)]
        failed[name] = [*with_status(report, "fail"), *notes]
    if not rank:
        print(json.dumps(failed))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
