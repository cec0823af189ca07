"""Uncommon ways to train that come close to a mistake, and that the run itself tells from it."""

import copy

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Sampler, TensorDataset

from tests.watch.outcomes.helpers import (
    HELD_OUT,
    TRAINED,
    Programs,
    X,
    Y,
    adam,
    classifier,
    evaluate,
    shuffled,
    step,
    train,
)

programs = Programs()


def move(model, directions, distance):
    for parameter, direction in zip(model.parameters(), directions, strict=True):
        parameter.data = parameter.data + distance * direction


@torch.no_grad()
def probe_the_loss(distance, scored_batches=0):
    model = classifier()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(scored_batches):
        model(X)
    for inputs, targets in shuffled():
        directions = [torch.randn_like(parameter) for parameter in model.parameters()]
        before = F.cross_entropy(model(inputs), targets)
        move(model, directions, distance)
        slope = (F.cross_entropy(model(inputs), targets) - before).sign()
        move(model, directions, -distance * (1 + optimizer.param_groups[0]["lr"] * slope))


@programs.sound
def a_search_without_gradients_takes_its_rate_from_an_optimizer():
    probe_the_loss(0.01)


@programs.sound
def such_a_search_follows_an_evaluation():
    probe_the_loss(0.01, scored_batches=70)


@programs.fails("outcome/work_done", "no update ever came")
def each_fold_gets_new_weights_and_no_epoch():
    model = nn.Linear(12, 4)
    _optimizer = adam(model)
    for _ in range(8):
        model.reset_parameters()
        evaluate(model)


@programs.fails("outcome/work_done", "no update ever came")
def such_a_search_never_moves():
    probe_the_loss(0.0)


@programs.fails("outcome/work_done", "no update ever came")
def checkpoints_are_scored_in_turn_beside_an_optimizer():
    model = classifier()
    _optimizer = adam(model)
    for number in range(8):
        model.load_state_dict({name: value + number for name, value in model.state_dict().items()})
        evaluate(model, DataLoader(TRAINED, 256))


@programs.notes("outcome/training_lasts")
def the_last_passes_only_score_and_nothing_asks_for_the_mode():
    model = classifier(nn.Dropout(0.1))
    optimizer = adam(model)
    loader = shuffled()
    for learns in (True, True, False, False):
        model.train(learns)
        for inputs, targets in loader:
            loss = F.cross_entropy(model(inputs), targets)
            if learns:
                step(optimizer, loss)
        evaluate(model)


def train_twice_from_epoch_0(*, goes_back):
    model = classifier()
    optimizer = adam(model)
    weights, moments = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    loader = DataLoader(TRAINED, 16, sampler=DistributedSampler(TRAINED, 1, 0))
    train(model, optimizer, loader=loader, epochs=1)
    if goes_back:
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    train(model, optimizer, loader=loader, epochs=1)


@programs.sound
def a_search_for_the_rate_is_undone_before_the_first_epoch():
    train_twice_from_epoch_0(goes_back=True)


@programs.fails("fetch/epoch_told")
def the_optimizer_is_restored_after_every_epoch():
    optimizer = adam(model := classifier())
    loader = DataLoader(TRAINED, 16, sampler=DistributedSampler(TRAINED, 1, 0))
    train(model, optimizer, loader=loader, after_epoch=lambda: optimizer.load_state_dict(optimizer.state_dict()))


@programs.fails("fetch/epoch_told")
def the_second_epoch_is_not_told():
    train_twice_from_epoch_0(goes_back=False)


class Noisy(Dataset):
    def __init__(self):
        self.generator = np.random.default_rng(0)
        self.start = self.generator.bit_generator.state

    def __len__(self):
        return 96

    def state_of_the_noise(self):
        return self.generator.bit_generator.state

    def __getitem__(self, index):
        return X[index] + self.generator.normal(0, 0.1), Y[index]


class NoisyByIndex(Noisy):
    def __getitem__(self, index):
        self.generator.bit_generator.state = self.start
        self.generator.bit_generator.advance(1000 * index)
        return super().__getitem__(index)


@programs.sound
def each_sample_has_its_own_place_in_one_stream_of_numbers():
    train(loader=DataLoader(NoisyByIndex(), 16, shuffle=True, num_workers=2), epochs=1)


@programs.fails("samples/random_draws")
def the_workers_all_begin_at_its_start():
    train(loader=DataLoader(Noisy(), 16, shuffle=True, num_workers=2), epochs=1)


class BothWays(nn.Module):
    def __init__(self, read_backwards):
        super().__init__()
        self.embedding = nn.Embedding(40, 16)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.head = nn.Linear(16, 2)
        self.read_backwards = read_backwards

    def forward(self, tokens):
        streams = [(self.embedding(tokens), tokens == 0)]
        streams.append(self.read_backwards(*streams[0]))
        results = [self.attention(states, states, states, key_padding_mask=mask)[0] for states, mask in streams]
        return self.head(sum(results).mean(1).flip(1))  # This flip is none of the attention's.


def train_both_ways(read_backwards):
    torch.manual_seed(0)
    model = BothWays(read_backwards)
    optimizer = adam(model)
    for _ in range(14):
        tokens = torch.randint(3, 40, (16, 16)) * (torch.arange(16) < torch.randint(4, 15, (16, 1)))
        step(optimizer, F.cross_entropy(model(tokens), (tokens[:, 0] > 20).long()))


@programs.notes("outcome/masks", "a flipped sequence")
def a_second_stream_reads_the_flipped_sequence():
    train_both_ways(lambda states, mask: (states.flip(1), mask.flip(1)))


@programs.fails("outcome/masks", "inverted")
def its_mask_is_negated_in_place_of_a_flip():
    train_both_ways(lambda states, mask: (states, ~mask))


def let_one_rate_fall_below_0(*, stops_learning):
    model = nn.Linear(12, 4)
    optimizer = torch.optim.SGD([{"params": [model.bias]}, {"params": [model.weight]}], 0.1)
    for number in range(80):
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - number / 30)
        bias = model.bias.detach() if stops_learning and number >= 30 else model.bias
        step(optimizer, F.cross_entropy(F.linear(X, model.weight, bias), Y))


@programs.sound
def a_rate_runs_on_for_a_group_that_no_longer_learns():
    let_one_rate_fall_below_0(stops_learning=True)


@programs.fails("outcome/schedule_fits", "below 0")
def that_group_still_learns():
    let_one_rate_fall_below_0(stops_learning=False)


@programs.sound
def nearly_all_weights_are_pruned_and_training_goes_on():
    optimizer = adam(model := classifier())
    evaluate(train(model, optimizer))
    for layer in (model[0], model[2]):
        layer.weight.data *= layer.weight.abs() > layer.weight.abs().quantile(0.97)
    evaluate(model)
    train(model, optimizer)


class Shuffler(Sampler):
    def __len__(self):
        return 8

    def __iter__(self):
        return iter([(torch.rand(256) < 1 / 8).nonzero().flatten().tolist() for _ in range(8)])


class PoissonSampler(Shuffler):
    pass


@programs.sound
def a_sampler_says_that_it_draws_each_batch_anew():
    train(loader=DataLoader(TRAINED, batch_sampler=PoissonSampler()))


@programs.notes("fetch/samples_once", "Shuffler repeated")
def a_sampler_does_so_and_claims_to_shuffle():
    train(loader=DataLoader(TRAINED, batch_sampler=Shuffler()))


@programs.fails("outcome/parameters_learn", "a single class", also={"outcome/loss_inputs": "note"})
def a_cross_entropy_has_one_score_and_one_float_for_each_sample():
    train(nn.Linear(12, 1), loss=lambda scores, targets: F.cross_entropy(scores, targets[:, None] / 3))


def train_at(rate_of):
    optimizer = adam(model := classifier())
    for epoch in range(6):
        for number, (inputs, targets) in enumerate(shuffled()):
            optimizer.param_groups[0]["lr"] = 0.01 * rate_of(number, 16 * epoch + number)
            step(optimizer, F.cross_entropy(model(inputs), targets))


def warm_up_and_decay(position):
    return min((position + 1) / 8, 1 - position / 200)


@programs.notes("outcome/schedule_fits", "warms up again")
def the_schedule_is_given_the_batchs_number():
    train_at(lambda number, _: warm_up_and_decay(number))


@programs.sound
def the_schedule_is_given_the_step():
    train_at(lambda _, position: warm_up_and_decay(position))


@programs.sound
def each_epoch_is_a_triangle():
    train_at(lambda number, _: 1.1 - abs(number - 8) / 8)


@programs.sound
def each_epoch_restarts_high_and_falls():
    train_at(lambda number, _: 1 - number / 16)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Linear(3, 32)
        self.attention = nn.MultiheadAttention(32, 2, batch_first=True)
        self.head = nn.Linear(32, 4)

    def forward(self, inputs):
        states = self.embedding(inputs.view(-1, 4, 3))
        return self.head(self.attention(states, states, states)[0].mean(1))


@programs.sound
def a_head_of_attention_is_as_wide_as_the_batch_is_long():
    train(Attending(), epochs=1)


def drop_the_result_of(name):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = classifier()
            self.add_module(name, nn.Linear(4, 4))

        def forward(self, inputs):
            states = self.body(inputs)
            getattr(self, name)(states)
            return states

    train(Encoder())


@programs.sound
def an_encoders_pooler_is_left_alone():
    drop_the_result_of("pooler")


@programs.notes("outcome/parameters_learn", "refiner ran and never got a gradient")
def another_layers_result_is_dropped():
    drop_the_result_of("refiner")


@programs.sound
def the_first_validation_is_the_best_and_a_sanity_check_came_before():
    class Task(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = classifier()

        def training_step(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("val_acc", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

        def configure_optimizers(self):
            return adam(self)

    def easy_samples(count):
        targets = torch.arange(count) % 4
        return DataLoader(TensorDataset(3 * torch.eye(12)[targets] + torch.randn(count, 12) / 10, targets), 32)

    best = pl.callbacks.ModelCheckpoint(monitor="val_acc", mode="max")
    trainer = pl.Trainer(accelerator="cpu", max_epochs=6, callbacks=best, logger=False, enable_progress_bar=False)
    trainer.fit(Task(), easy_samples(640), easy_samples(160))


@programs.sound
def a_head_is_given_features_whose_batch_statistics_lag_behind():
    body = nn.Sequential(nn.Linear(12, 12), nn.BatchNorm1d(12, momentum=0.001)).requires_grad_(False)
    model = nn.ModuleList([body, classifier()])
    body[0].weight *= 0.1
    optimizer = adam(model)
    for _ in range(3):
        model.train()
        for inputs, targets in shuffled():
            step(optimizer, F.cross_entropy(model[1](body(inputs)), targets))
        model.eval()
        with torch.no_grad():
            for inputs, _ in DataLoader(HELD_OUT, 32):
                model[1](body(inputs))


@pytest.mark.parametrize("name", programs)
def test_what_is_found(name):
    programs.judge(name)
