"""Sound methods that make the very calls of a mistake. Each stands beside a twin whose names say nothing."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, Sampler, TensorDataset

from conformance.watching.words import has_word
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
    through_a_file,
    train,
)

programs = Programs()


def lower_entropy_in_eval_mode(model):
    optimizer = adam(model.eval(), 1e-4)
    for inputs, _ in DataLoader(HELD_OUT, 16):
        step(optimizer, torch.special.entr(model(inputs).softmax(1)).sum(1).mean())


@programs.notes("effects/training_mode", "the name `adapt` suggests")
def entropy_is_lowered_on_new_samples():
    def adapt(model):
        lower_entropy_in_eval_mode(model)

    adapt(train(classifier(nn.BatchNorm1d(24))))


@programs.fails("effects/training_mode")
def words_in_variables_do_not_say_what_the_loop_does():
    adapter = tta = train(classifier(nn.BatchNorm1d(24)))
    lower_entropy_in_eval_mode(adapter or tta)


@programs.fails("effects/training_mode")
def the_loop_of_an_adaptation_has_trained_in_training_mode_before():
    def adapt(model):
        optimizer = adam(model)
        for _ in range(2):
            for inputs, targets in shuffled():
                step(optimizer, F.cross_entropy(model(inputs), targets))
            evaluate(model)

    adapt(classifier(nn.Dropout(0.1)))


class Features(nn.Module):
    def __init__(self, *names):
        super().__init__()
        self.layers = nn.ModuleDict({name: nn.Linear(12, 12) for name in names})
        self.head = nn.Linear(12, 4)

    def forward(self, inputs):
        return self.head(sum(layer(inputs) for layer in self.layers.values()))


def train_only_the_head(*names):
    model = Features(*names)
    train(model, adam(model.head))


@programs.notes("effects/parameters_optimized", "reservoir")
def a_layer_is_named_as_fixed():
    train_only_the_head("reservoir")


@programs.fails("effects/parameters_optimized")
def another_layer_is_left_out_with_it():
    train_only_the_head("reservoir", "encoder")


def one_draw():
    return random.Random(0).choices(range(256), k=256)


@programs.notes("fetch/samples_once", "`bootstrap`")
def a_member_gets_one_fixed_draw():
    bootstrap = one_draw()
    train(loader=DataLoader(TRAINED, 16, sampler=bootstrap))


@programs.notes("fetch/samples_once", "`ClassBalancedSampler`")
def the_samplers_own_name_says_so():
    train(loader=DataLoader(TRAINED, 16, sampler=evening_out()))


class ClassBalancedSampler(Sampler):
    def __len__(self):
        return 256

    def __iter__(self):
        return iter(one_draw())


def evening_out():
    return ClassBalancedSampler()


@programs.fails("fetch/samples_once")
def one_fixed_draw_stands_in_for_a_shuffle():
    train(loader=DataLoader(TRAINED, 16, sampler=one_draw()))


def train_on_the_first_batch():
    model = classifier()
    optimizer = adam(model)
    loader = DataLoader(TRAINED, 16)
    for _ in range(20):
        inputs, targets = next(iter(loader))
        step(optimizer, F.cross_entropy(model(inputs), targets))


@programs.notes("fetch/samples_once", "`overfit_one_batch`")
def overfit_one_batch():
    train_on_the_first_batch()


@programs.fails("fetch/samples_once")
def train_one_batch(*, overfit=False):
    assert not overfit
    train_on_the_first_batch()


def train_on_half_of_the_test_set(labels):
    model = train(loader=DataLoader(TensorDataset(X[:320], torch.cat([Y[:256], labels])), 16, shuffle=True))
    test_loader = DataLoader(HELD_OUT, 32)
    evaluate(model, test_loader)


@programs.notes("samples/held_out", "`pseudo_labels`")
def the_model_labels_test_samples_for_itself():
    with torch.no_grad():
        pseudo_labels = classifier().eval()(X[256:320]).argmax(1)
    train_on_half_of_the_test_set(pseudo_labels)


@programs.fails("samples/held_out")
def the_splits_overlap():
    train_on_half_of_the_test_set(Y[256:320])


def train_in_two_jobs():
    saved = None
    for _ in range(2):
        model = classifier()
        optimizer = adam(model)
        if saved is not None:
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
        schedule = LambdaLR(optimizer, lambda epoch: 0.6**epoch)
        train(model, optimizer, after_epoch=schedule.step)
        parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
        saved = through_a_file({name: part.state_dict() for name, part in parts.items()})


@programs.notes("state/resumed_whole", "`rewarm_for_new_data`")
def rewarm_for_new_data():
    train_in_two_jobs()


@programs.fails("state/resumed_whole")
def the_schedule_is_not_restored():
    rewarm_steps = 0
    assert not rewarm_steps
    train_in_two_jobs()


def save_the_first_weights(model, optimizer=None):
    first = copy.deepcopy(model.state_dict())
    train(model, optimizer, after_epoch=lambda: through_a_file([first, optimizer and optimizer.state_dict()]))


@programs.notes("state/weights_saved", "`nn.utils.parameters_to_vector`")
def the_trained_weights_are_kept_as_one_vector():
    save_the_first_weights(model := classifier())
    through_a_file(nn.utils.parameters_to_vector(model.parameters()))


@programs.fails("state/weights_saved")
def a_checkpoint_to_resume_from_is_stale_whatever_else_is_kept():
    model = classifier()
    save_the_first_weights(model, adam(model))
    through_a_file(nn.utils.parameters_to_vector(model.parameters()))


def reset_the_statistics_of_a_copy(model):
    twin = copy.deepcopy(model)
    twin[1].reset_running_stats()
    return twin


@programs.notes("state/trained_weights", "`fold_batch_norm`")
def the_statistics_move_into_the_weights():
    def fold_batch_norm(model):
        norm = model[1]
        twin = reset_the_statistics_of_a_copy(model)
        twin[1].weight.data = norm.weight.data / (norm.running_var + norm.eps).sqrt()
        twin[1].bias.data = norm.bias.data - norm.running_mean * twin[1].weight.data
        return twin

    model = train(classifier(nn.BatchNorm1d(24)))
    evaluate(fold_batch_norm(model))


@programs.fails("state/trained_weights")
def the_statistics_are_lost():
    model = train(classifier(nn.BatchNorm1d(24)))
    evaluate(reset_the_statistics_of_a_copy(model))


def score_across_the_batch():
    model = nn.Linear(12, 1)
    optimizer = adam(model)
    for inputs, targets in shuffled():
        step(optimizer, F.cross_entropy(model(inputs).squeeze(1), (targets > 1).float()))


@programs.notes("outcome/axes", "`listwise_ranking`")
def listwise_ranking():
    score_across_the_batch()


@programs.fails("outcome/axes")
def a_regression_with_a_cross_entropy():
    score_across_the_batch()


@pytest.mark.parametrize("name", programs)
def test_what_is_found(name):
    programs.judge(name)


@pytest.mark.parametrize(
    ("name", "is_named"),
    [("KFold", True), ("fold2", True), ("N_TRIALS", True), ("folder", False), ("unfold", False), ("industrial", False)],
)
def test_only_whole_words_count(name, is_named):
    assert has_word(name, "folds?|trials?") is is_named
