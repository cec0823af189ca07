"""Gradients, parameters and batches that a program leaves alone on purpose, each beside the like mistake."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from tests.watch.outcomes.helpers import TRAINED, Programs, X, adam, classifier, shuffled, step, train

programs = Programs()
APPLIED = "effects/gradients_applied"
OPTIMIZED = "effects/parameters_optimized"
USED = "fetch/batches_used"


def terms_of(model):
    for inputs, targets in shuffled():
        scores = model(inputs)
        yield F.cross_entropy(scores, targets), scores.square().mean() / 100


def size_of(model):
    return sum(parameter.grad.norm() for parameter in model.parameters())


@programs.notes(APPLIED)
def a_helper_reads_one_terms_gradients():
    model = classifier()
    optimizer = adam(model)
    for first, second in terms_of(model):
        optimizer.zero_grad()
        second.backward(retain_graph=True)
        size_of(model)
        step(optimizer, first + second)


@programs.fails(APPLIED)
def one_terms_gradients_are_clipped_and_then_cleared():
    model = classifier()
    optimizer = adam(model)
    for first, second in terms_of(model):
        optimizer.zero_grad()
        second.backward(retain_graph=True)
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        step(optimizer, first)


@programs.notes(APPLIED)
def a_hook_reads_one_terms_gradients():
    model = classifier()
    optimizer = adam(model)
    model[2].register_full_backward_hook(lambda *_: None)
    for first, second in terms_of(model):
        second.backward(retain_graph=True)
        step(optimizer, first)


@programs.notes(APPLIED)
def a_tensors_hook_reads_one_terms_gradients():
    model = classifier()
    optimizer = adam(model)
    model[2].weight.register_hook(lambda _: None)
    for first, second in terms_of(model):
        second.backward(retain_graph=True)
        step(optimizer, first)


@programs.notes(APPLIED, "never stepped")
def a_snapshots_gradients_reduce_the_variance():
    model = classifier()
    snapshot = copy.deepcopy(model)
    optimizer = adam(model)
    only_clears = adam(snapshot)
    for inputs, targets in shuffled():
        only_clears.zero_grad()
        F.cross_entropy(snapshot(inputs), targets).backward()
        corrections = [parameter.grad / 10 for parameter in snapshot.parameters()]
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        for parameter, correction in zip(model.parameters(), corrections, strict=True):
            parameter.grad -= correction
        optimizer.step()


@programs.notes(APPLIED, "never stepped")
def a_critic_that_has_not_started_yet():
    model = classifier()
    critic = nn.Linear(4, 1)
    optimizer = adam(model)
    late = torch.optim.Adam(critic.parameters())
    for epoch in range(2):
        for inputs, targets in shuffled():
            scores = model(inputs)
            step(optimizer, F.cross_entropy(scores, targets) - critic(scores).mean() / 100)
            if epoch >= 5:
                late.step()


@programs.fails(APPLIED, "never stepped")
def a_head_whose_optimizer_is_forgotten():
    model = classifier()
    optimizer = adam(model[0])
    forgotten = adam(model[2])
    train(model, optimizer, after_step=forgotten.zero_grad)


class Filtered(nn.Module):
    def __init__(self):
        super().__init__()
        self.edges = nn.Linear(12, 12, bias=False)
        self.edges.weight.data.copy_(torch.eye(12) - torch.eye(12).roll(1, 0) / 2)
        self.mixing = nn.Linear(12, 12)
        self.mixing.weight.data = torch.randn(12, 12) / 4
        self.rest = classifier()

    def forward(self, inputs):
        return self.rest(self.mixing(self.edges(inputs)))


@programs.notes(OPTIMIZED, "edges")
def a_fixed_filter_is_left_out():
    model = Filtered()
    train(model, adam(nn.Sequential(model.mixing, model.rest)))


@programs.fails(OPTIMIZED, "mixing")
def a_layer_with_its_own_random_start_is_left_out():
    model = Filtered()
    train(model, adam(nn.Sequential(model.edges, model.rest)))


@programs.fails(OPTIMIZED, "layers.0")
def the_cloned_layers_of_a_transformer_are_left_out():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(12, 2, 16, 0.0, batch_first=True), 2)
    model = nn.Sequential(nn.Unflatten(1, (1, 12)), encoder, nn.Flatten(), classifier())
    train(model, adam(model[3]), epochs=1)


@programs.notes(USED)
def a_buffer_is_trained_on_after_every_fourth_batch():
    model = classifier()
    optimizer = adam(model)
    buffer = []
    for index, batch in enumerate(DataLoader(TRAINED, 4)):
        buffer.append(batch)
        if index % 4 == 3:
            inputs, targets = buffer[index // 2]
            step(optimizer, F.cross_entropy(model(inputs), targets))


@programs.fails(USED)
def a_stray_next_in_a_loop_with_a_continue():
    model = classifier()
    optimizer = adam(model)
    for inputs, targets in (batches := iter(shuffled())):
        if len(inputs) < 2:
            continue
        next(batches, None)
        step(optimizer, F.cross_entropy(model(inputs), targets))


@programs.notes(USED)
def a_continue_in_a_loop_that_calls_next_on_something_else():
    model = classifier()
    optimizer = adam(model)
    for inputs, targets in DataLoader(TRAINED, 4):
        if not (targets == 0).any():
            continue
        step(optimizer, F.cross_entropy(model(inputs.to(next(model.parameters()).device)), targets))


class ManyHeads(nn.Module):
    def __init__(self, pretrained):
        super().__init__()
        self.backbone = copy.deepcopy(pretrained)
        self.heads = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

    def forward(self, inputs):
        return sum(head(self.backbone(inputs)) for head in self.heads)


@programs.notes(OPTIMIZED, "backbone")
def a_copied_backbone_beside_a_list_of_heads():
    model = ManyHeads(train(epochs=1))
    train(model, adam(model.heads))


@programs.fails(OPTIMIZED, "Linear")
def a_head_on_its_own_is_left_out_of_a_program_with_a_fixed_filter():
    model = Filtered()
    head = nn.Linear(4, 4)
    train(model, loss=lambda scores, targets: F.cross_entropy(head(scores), targets))


def regress(rate, epochs=3):
    model = classifier()
    optimizer = torch.optim.SGD(model.parameters(), rate)
    train(model, optimizer, loss=lambda scores, _: F.mse_loss(scores, X[:16, :4]), epochs=epochs)


@programs.notes("outcome/finite", "a trial at a lower rate")
def a_search_whose_highest_rate_diverges():
    for rate in (0.01, 100.0, 0.1):
        regress(rate)


@programs.fails("outcome/finite")
def a_search_in_which_all_trials_diverge():
    for rate in (100.0, 200.0):
        regress(rate)


@programs.fails("outcome/finite")
def the_final_run_after_a_search_diverges():
    regress(0.01, epochs=1)
    regress(100.0)


@programs.fails("outcome/finite")
def two_folds_diverge_at_one_rate():
    for rate in (0.01, 100.0, 100.0):
        regress(rate)


@pytest.mark.parametrize("name", programs)
def test_what_is_found(name):
    programs.judge(name)
