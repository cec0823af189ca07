"""Calls in training mode that show as evaluations only by the program's names, or by what becomes of their results."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.watch.outcomes.helpers import Programs, X, Y, adam, classifier, step

programs = Programs()
EVALUATION = "effects/evaluation_mode"
SEEN = "was evaluated in training mode"
ADJACENCY = 0.9 * torch.eye(384) + 0.1 * torch.eye(384).roll(1, 0)
idx_train, idx_val, idx_test = torch.arange(384).split([256, 64, 64])
graph = SimpleNamespace(train_mask=torch.arange(384) < 256, test_mask=torch.arange(384) >= 320)


class GCN(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(12, 24)
        self.second = nn.Linear(24, 4)

    def forward(self, nodes, adjacency):
        hidden = F.dropout(F.relu(adjacency @ self.first(nodes)), 0.2, training=self.training)
        return adjacency @ self.second(hidden)


def hits(scores, labels):
    return (scores.argmax(1) == labels).float().mean().item()


def fitted(after_epoch=lambda _: None):
    model = GCN()
    optimizer = adam(model)
    for _ in range(40):
        model.train()
        out = model(X, ADJACENCY)
        step(optimizer, F.cross_entropy(out[graph.train_mask], Y[graph.train_mask]))
        after_epoch(model)
    return model


def score(model):
    out = model(X, ADJACENCY)
    pred = out.argmax(1)
    return (pred[graph.test_mask] == Y[graph.test_mask]).sum().item()


@programs.notes(EVALUATION, SEEN)
def a_graph_is_scored_at_the_end():
    score(fitted())


@programs.notes(EVALUATION, SEEN)
def a_graph_is_scored_in_each_epoch():
    fitted(score)


@programs.notes(EVALUATION, SEEN)
def a_graph_is_scored_in_the_calling_statement():
    model = fitted()
    hits(model(X, ADJACENCY)[idx_test], Y[idx_test])


@programs.fails(EVALUATION, SEEN)
def a_graph_is_scored_at_the_end_without_gradients():
    torch.no_grad()(score)(fitted())


@programs.notes(EVALUATION, SEEN)
def a_graph_is_scored_in_each_epoch_without_gradients():
    fitted(torch.no_grad()(score))


@programs.sound
def a_graph_is_scored_in_eval_mode():
    score(fitted(lambda model: score(model.eval())))


def as_pygcn(*, is_fast, switch=nn.Module.eval):
    model = GCN()
    optimizer = adam(model)
    for _ in range(40):
        model.train()
        optimizer.zero_grad()
        output = model(X, ADJACENCY)
        loss_train = F.cross_entropy(output[idx_train], Y[idx_train])
        loss_train.backward()
        optimizer.step()
        if not is_fast:
            switch(model)
            output = model(X, ADJACENCY)
        hits(output[idx_val], Y[idx_val])
    return model


@programs.sound
def pygcn():
    score(as_pygcn(is_fast=False))


@programs.sound
def pygcn_in_fast_mode():
    score(as_pygcn(is_fast=True).eval())


@programs.notes(EVALUATION, SEEN)
def pygcn_validates_without_eval():
    score(as_pygcn(is_fast=False, switch=lambda _: None).eval())


def fitted_with_figures():
    model = GCN()
    optimizer = adam(model)
    for _ in range(40):
        out = model(X, ADJACENCY)
        hits(out[idx_val], Y[idx_val])
        step(optimizer, F.cross_entropy(out[idx_train], Y[idx_train]))
    return model


@programs.sound
def the_training_pass_gives_a_figure_too():
    fitted_with_figures()


@programs.notes(EVALUATION, SEEN)
def the_training_pass_gives_a_figure_and_the_test_lacks_eval():
    score(fitted_with_figures())


def scored_before_each_update(measure):
    model = GCN()
    optimizer = adam(model)
    for _ in range(40):
        model.train()
        loss = F.cross_entropy(model(X, ADJACENCY)[idx_train], Y[idx_train])
        measure(model)
        step(optimizer, loss)


@programs.notes(EVALUATION, SEEN)
def a_graph_is_scored_right_after_its_training_pass():
    scored_before_each_update(score)


@programs.notes(EVALUATION, SEEN)
def a_graph_is_scored_right_after_its_training_pass_without_gradients():
    scored_before_each_update(torch.no_grad()(score))


@programs.sound
def dropout_is_turned_on_to_sample_the_test_nodes():
    model = fitted().eval().train()
    torch.stack([model(X, ADJACENCY)[idx_test] for _ in range(8)]).std(0)


@programs.sound
def a_second_pass_gives_targets_for_the_unlabelled_nodes():
    model = GCN()
    optimizer = adam(model)
    for _ in range(40):
        out = model(X, ADJACENCY)
        target = model(X, ADJACENCY).detach()
        loss = F.cross_entropy(out[idx_train], Y[idx_train]) + 0.1 * F.mse_loss(out[idx_test], target[idx_test])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@programs.sound
def a_mask_for_padding_is_no_split():
    model = fitted()
    valid_mask = Y >= 0
    noisy = model(X, ADJACENCY)
    noisy[valid_mask].std()


def with_dropout():
    return classifier(nn.Dropout(0.2))


def trained(model):
    optimizer = adam(model)
    for _ in range(40):
        step(optimizer, F.cross_entropy(model(X[:256]), Y[:256]))
    return model


@programs.sound
def a_shape_is_printed():
    model = trained(with_dropout())
    test_input = torch.randn(2, 12)
    test_output = model(test_input)
    print(test_input.shape, test_output.shape)


@programs.sound
def a_shape_is_asserted_without_gradients():
    model = trained(with_dropout())
    test_input = torch.randn(2, 12)
    with torch.no_grad():
        shape = model(test_input).size()
    assert shape == (2, 4)


@programs.sound
def noise_is_sent_through_and_dropped():
    model = trained(with_dropout())
    test_input = torch.randn(2, 12)
    model(test_input)


@programs.notes(EVALUATION, SEEN)
def a_shape_check_moves_the_trained_statistics():
    model = trained(classifier(nn.BatchNorm1d(24)))
    test_input = torch.randn(2, 12)
    print(model(test_input).shape)


@programs.notes(EVALUATION, SEEN)
def a_made_up_test_set_is_scored():
    model = trained(with_dropout())
    x_test = torch.randn(64, 12)
    scores = model(x_test)
    print(scores.shape)
    hits(scores, x_test[:, :4].argmax(1))


@programs.notes(EVALUATION, SEEN)
def a_result_is_scored_after_a_branch_that_could_replace_it():
    model = trained(with_dropout())
    x_val = X[256:]
    scores = model(x_val)
    if scores.dim() == 1:
        scores = torch.zeros(128, 4)
    hits(scores, Y[256:])


@programs.fails(EVALUATION, SEEN)
def a_result_is_scored_at_the_top_of_the_next_round():
    model = trained(with_dropout())
    scores = None
    for start in (256, 320):
        if scores is not None:
            hits(scores, Y[start - 64 : start])
        with torch.no_grad():
            scores = model(X[start : start + 64])
        print(scores.shape)


@programs.fails(EVALUATION, SEEN)
def shapes_are_checked_and_then_eval_is_forgotten():
    model = trained(with_dropout())
    with torch.no_grad():
        for rows in (1, 2, 3):
            print(model(torch.randn(rows, 12)).shape)
        hits(model(X[256:]), Y[256:])


def transductive(weight):
    model = with_dropout()
    optimizer = adam(model)
    x_test = X[256:]
    for _ in range(40):
        loss = F.cross_entropy(model(X[:256]), Y[:256])
        scores = model(x_test)
        if weight:
            loss = loss - weight * (scores.softmax(1) * scores.log_softmax(1)).sum(1).mean()
        step(optimizer, loss)
    return model


@programs.sound
def a_transductive_loss():
    transductive(0.1)


@programs.notes(EVALUATION, SEEN)
def a_score_comes_between_the_loss_and_its_backward_pass():
    transductive(0)


@programs.notes(EVALUATION, SEEN)
def a_transductive_loss_and_a_test_without_eval():
    model = transductive(0.1)
    x_val = X[256:]
    hits(model(x_val), Y[256:])


@programs.sound
def a_model_adapts_and_then_predicts_with_the_new_samples_statistics():
    model = trained(classifier(nn.BatchNorm1d(24)))
    optimizer = adam(model, 0.001)
    x_test = X[256:]
    for _ in range(20):
        scores = model(x_test)
        step(optimizer, -(scores.softmax(1) * scores.log_softmax(1)).sum(1).mean())
    hits(model(x_test), Y[256:])


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.choices = nn.ModuleList([with_dropout(), nn.Linear(12, 4)])
        self.alphas = nn.Parameter(torch.zeros(2))

    def forward(self, inputs):
        return sum(share * choice(inputs) for share, choice in zip(self.alphas.softmax(0), self.choices, strict=True))


@programs.sound
def first_order_darts():
    model = Mixture()
    weights = adam(model.choices)
    architecture = torch.optim.Adam([model.alphas], 0.01)
    x_val = X[256:]
    for _ in range(40):
        step(weights, F.cross_entropy(model(X[:256]), Y[:256]))
        step(architecture, F.cross_entropy(model(x_val), Y[256:]))


@programs.sound
def a_result_that_is_followed_is_not_kept_alive():
    model = trained(with_dropout())
    optimizer = adam(model)
    x_val = X[256:].clone()
    gone = weakref.ref(x_val)
    step(optimizer, F.cross_entropy(model(x_val), Y[256:]))
    del x_val
    assert gone() is None
    hits(model.eval()(X), Y)


@programs.notes(EVALUATION, SEEN)
def a_saliency_map_with_dropout():
    model = trained(with_dropout())
    x_test = X[256:].clone().requires_grad_()
    model(x_test).amax(1).sum().backward()


@pytest.mark.parametrize("name", programs)
def test_what_is_found(name):
    programs.judge(name)
