"""Programs for two ranks. `torchrun` runs this file, which watches each in turn and prints what failed."""

import itertools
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


def train_in_rounds(after_round):
    local = network()
    for _ in range(3):
        train(local)
        after_round(local)


@finds()
def the_ranks_average_after_each_round(model, rank):
    def average(local):
        for parameter in local.parameters():
            torch.distributed.all_reduce(parameter.data.div_(2))

    train_in_rounds(average)


@finds("effects/replicas_equal")
def each_round_starts_afresh_and_nothing_is_shared(model, rank):
    seeds = iter(range(1, 4))

    def start_afresh(local):
        torch.manual_seed(next(seeds))
        local.apply(lambda layer: getattr(layer, "reset_parameters", dict)())

    train_in_rounds(start_afresh)


@finds("effects/replicas_equal")
def two_stages_bypass_the_wrapper_and_the_second_starts_from_one_rank(model, rank):
    train(model.module)
    for parameter in model.parameters():
        torch.distributed.broadcast(parameter.data, 0)
    train(model.module)


@finds()
def the_wrapper_is_told_to_leave_an_expert_to_each_rank(model, rank):
    torch.manual_seed(rank)
    layers = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(layers, ["1.weight", "1.bias"])
    train(DistributedDataParallel(layers))


class AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(context, share):
        torch.distributed.all_reduce(total := share.clone())
        return total

    @staticmethod
    def backward(context, gradient):
        return gradient


@finds("a note of effects/replicas_equal")
def the_loss_adds_up_each_ranks_share_of_a_head(model, rank):
    torch.manual_seed(rank)
    head = nn.Linear(1, 1)
    train(lambda x: AllReduce.apply(head(model(x))), SGD([*model.parameters(), *head.parameters()], 0.1))


@finds("a note of effects/replicas_equal")
def each_rank_learns_a_change_to_its_own_inputs(model, rank):
    change = torch.zeros(8, 2, 3, requires_grad=True)
    train(lambda x: model(x + change.mean(0)), SGD([*model.parameters(), change], 0.1))


@finds()
def the_ranks_take_turns_on_one_loader(model, rank):
    optimizer = SGD(model.parameters(), 0.1)
    for batch in itertools.islice(data.DataLoader(samples(32), 2), rank, None, 2):
        step(model, optimizer, batch)


@finds()
def a_few_labelled_samples_are_on_every_rank(model, rank):
    optimizer = SGD(model.parameters(), 0.1)
    many = data.DataLoader(samples(64), 8, sampler=data.DistributedSampler(range(64), shuffle=False))
    for few, more in zip(data.DataLoader(samples(seed=1), 4), many, strict=True):
        step(model, optimizer, [torch.cat(pair) for pair in zip(few, more, strict=True)])


def own_rows(rank):
    return data.DataLoader(data.Subset(samples(32), range(rank, 32, 2)), 2)


@finds("a note of effects/replicas_equal")
def each_rank_tries_a_rate_of_its_own(model, rank):
    local = network()
    train(local, SGD(local.parameters(), lr=(0.1, 0.03)[rank]), data.DataLoader(samples(32), 2))


@finds("effects/replicas_equal")
def the_wrapped_ranks_have_different_rates(model, rank):
    train(model, SGD(model.parameters(), lr=(0.1, 0.03)[rank]))


@finds("a note of effects/replicas_equal")
def each_rank_has_rows_of_its_own(model, rank):
    fold = rank
    train(network(), loader=own_rows(fold))


@finds("a note of effects/replicas_equal")
def each_rank_takes_one_item_of_a_split(model, rank):
    folds = map(own_rows, range(2))
    train(network(), loader=list(folds)[rank])


@finds("effects/replicas_equal")
def the_wrapper_is_forgotten(model, rank):
    fold = 1
    train(network(), loader=own_rows(fold ^ rank))


@finds("effects/replicas_equal")
def a_trial_divides_its_samples_and_forgets_the_wrapper(model, rank):
    trial = rank
    train(local := network(), SGD(local.parameters(), 0.1 + trial / 100))


@finds("effects/replicas_equal")
def a_trial_shares_the_gradients_of_only_one_parameter(model, rank):
    local = network()
    next(local.parameters()).register_post_accumulate_grad_hook(lambda own: torch.distributed.all_reduce(own.grad))
    trial = rank
    train(local, loader=own_rows(trial))


def train_and_meet(rank, meet):
    local = network()
    optimizer = SGD(local.parameters(), 0.1)
    for number, batch in enumerate(own_rows(rank), 1):
        step(local, optimizer, batch)
        for parameter in local.parameters() if number % 3 == 0 else ():
            meet(parameter.data)


@finds("a note of effects/replicas_equal")
def local_sgd_ends_between_two_averagings(model, rank):
    train_and_meet(rank, lambda values: torch.distributed.all_reduce(values.div_(2)))


@finds("effects/replicas_equal")
def the_first_ranks_weights_overwrite_the_others_now_and_then(model, rank):
    train_and_meet(rank, lambda values: torch.distributed.broadcast(values, 0))


@finds("effects/replicas_equal")
def the_ranks_start_afresh_from_one_seed_now_and_then(model, rank):
    train_and_meet(rank, lambda values: values.uniform_(-1, 1))


@finds("a note of effects/replicas_equal")
def one_rank_has_more_batches_under_join(model, rank):
    with model.join():
        train(model, loader=data.DataLoader(samples(16 + 8 * rank, seed=rank), 2))


@finds()
def all_ranks_make_rollouts_from_the_same_prompts(model, rank):
    torch.manual_seed(rank)
    train(lambda x: model(x) + torch.randn(1), SGD(model.parameters(), 0.1), data.DataLoader(samples(32), 2))


def split_and_train(model, seed):
    trained, held_out = data.random_split(samples(64), [48, 16], torch.Generator().manual_seed(seed))
    train(model, loader=data.DataLoader(trained, 4, sampler=data.DistributedSampler(trained)))
    with torch.no_grad():
        for x, _ in data.DataLoader(held_out, 8):
            model.eval().module(x)


@finds("fetch/samples_once")
def each_rank_splits_with_its_own_seed(model, rank):
    split_and_train(model, rank)


@finds()
def all_ranks_split_with_one_seed(model, rank):
    split_and_train(model, 0)


@finds()
def each_rank_is_given_its_own_subset(model, rank):
    train(model, loader=own_rows(rank))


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
