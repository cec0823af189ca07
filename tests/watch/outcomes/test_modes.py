"""Calls in an unusual mode that are meant, each beside the mistake that it resembles."""

import copy
import itertools
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from tests.watch.outcomes.helpers import HELD_OUT, Programs, X, Y, adam, classifier, evaluate, shuffled, step, train

programs = Programs()
EVALUATION = "effects/evaluation_mode"
TRAINING = "effects/training_mode"


def with_dropout():
    return classifier(nn.Dropout(0.2))


def with_statistics():
    return classifier(nn.BatchNorm1d(24))


@torch.no_grad()
def call_on(model, batches):
    for inputs, _ in batches:
        model(inputs)


@programs.notes(EVALUATION)
def statistics_are_measured_on_a_part_of_the_training_set():
    model = with_statistics()
    loader = shuffled()
    train(model, loader=loader, after_epoch=lambda: call_on(model, itertools.islice(loader, 8)))


@programs.fails(EVALUATION)
def the_whole_training_set_is_scored_in_training_mode():
    model = with_statistics()
    loader = shuffled()
    train(model, loader=loader, after_epoch=lambda: call_on(model, loader))


@programs.sound
def a_model_with_dropout_is_calibrated_before_training():
    model = with_dropout()
    call_on(model, loader := shuffled())
    train(model, loader=loader)


@programs.fails(EVALUATION)
def a_model_with_dropout_gets_its_baseline_in_training_mode():
    model = with_dropout()
    call_on(model, DataLoader(HELD_OUT, 32))
    train(model)


@programs.sound
def dropout_at_prediction_on_a_tiled_batch():
    model = with_dropout()

    def acquire():
        model.train()
        with torch.no_grad():
            for inputs, _ in DataLoader(HELD_OUT, 16):
                model(inputs.repeat(8, 1))

    train(model, after_epoch=acquire)


@programs.fails(EVALUATION)
def several_crops_are_evaluated_after_a_call_of_train():
    model = with_dropout()
    crops = [(inputs + torch.randn(8, 12) / 10, target) for inputs, target in HELD_OUT]
    loader = DataLoader(crops, 16)
    train(model, after_epoch=lambda: call_on(model.train(), ((inputs.flatten(0, 1), None) for inputs, _ in loader)))


class Recurrent(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.cells = nn.GRU(12, 16, layers, batch_first=True)
        self.cells.dropout = 0.2
        self.head = nn.Linear(16, 4)

    def forward(self, inputs):
        return self.head(self.cells(inputs[:, None])[0][:, 0])


@programs.sound
def the_dropout_of_a_single_recurrent_layer_does_nothing():
    call_on(train(Recurrent(1)), DataLoader(HELD_OUT, 32))


@programs.fails(EVALUATION)
def the_dropout_between_recurrent_layers_stays_on():
    call_on(train(Recurrent(2)), DataLoader(HELD_OUT, 32))


def measure_and_evaluate(evaluated):
    model = with_statistics()
    val_loader = DataLoader(HELD_OUT, 32)
    train(model, after_epoch=lambda: (call_on(model.train(), val_loader), evaluate(model, DataLoader(evaluated, 32))))


@programs.fails(EVALUATION)
def a_validation_in_training_mode_comes_before_a_sound_test():
    measure_and_evaluate([(inputs + 0.01, target) for inputs, target in HELD_OUT])


@programs.sound
def statistics_adapt_to_the_samples_that_are_then_evaluated():
    measure_and_evaluate(HELD_OUT)


def without_a_loader(is_due):
    model = with_dropout()
    optimizer = adam(model)
    for index in range(80):
        if is_due(index):
            with torch.no_grad():
                model(X[:64])
        step(optimizer, F.cross_entropy(model(X[:256]), Y[:256]))


@programs.notes(EVALUATION)
def self_conditioning_in_a_fifth_of_the_steps():
    coin = random.Random(1)
    without_a_loader(lambda _: coin.random() < 0.2)


@programs.fails(EVALUATION)
def an_evaluation_in_every_fifth_step():
    without_a_loader(lambda index: index % 5 == 4)


def full_batch(model):
    optimizer = adam(model)
    for _ in range(40):
        step(optimizer, F.cross_entropy(model(X[:256]), Y[:256]))
    return model


@programs.notes(EVALUATION, "was evaluated in training mode")
def a_last_score_with_gradients_and_dropout():
    x_test = X[256:]
    full_batch(with_dropout())(x_test).argmax(1)


@programs.notes(EVALUATION, "was evaluated in training mode")
def a_score_in_the_loop_with_gradients_and_statistics():
    def validate():
        return F.cross_entropy(model(X[256:]), Y[256:]).item()

    model = with_statistics()
    optimizer = adam(model)
    for index in range(60):
        step(optimizer, F.cross_entropy(model(X[:256]), Y[:256]))
        if index % 20 == 19:
            validate()


@programs.sound
def a_last_score_with_gradients_and_without_dropout():
    x_test = X[256:]
    full_batch(with_dropout()).eval()(x_test).argmax(1)


@programs.sound
def a_model_adapts_to_new_samples():
    model = full_batch(with_statistics())
    optimizer = adam(model, 0.001)
    x_test = X[256:]
    for _ in range(20):
        scores = model(x_test)
        step(optimizer, -(scores.softmax(1) * scores.log_softmax(1)).sum(1).mean())


@programs.sound
def training_has_names_that_resemble_an_evaluations():
    eval_net = with_dropout()
    optimizer = adam(eval_net)
    criterion = nn.CrossEntropyLoss()
    valid = torch.arange(256) % 8 > 0
    x_train_val = X[:256]
    for _ in range(20):
        step(optimizer, criterion(eval_net(X[:256])[valid], Y[:256][valid]))
    for _ in range(20):
        step(optimizer, criterion(eval_net(x_train_val), Y[:256]))


def distil(teacher, student, after_step=lambda: None):
    optimizer = adam(student)
    for _ in range(2):
        for inputs, _ in shuffled():
            with torch.no_grad():
                targets = teacher(inputs).softmax(1)
            step(optimizer, F.cross_entropy(student(inputs), targets))
            after_step()


@programs.notes(TRAINING, "teaches with fixed weights")
def a_teacher_is_left_in_training_mode():
    distil(copy.deepcopy(train(with_dropout())), classifier())


@programs.notes(TRAINING, "teaches with fixed weights")
def a_teacher_is_left_in_training_mode_beside_its_old_optimizer():
    teacher = with_statistics()
    train(teacher, optimizer := adam(teacher))
    distil(teacher, classifier())
    assert optimizer.state


@programs.sound
def a_teacher_in_eval_mode():
    distil(train(with_dropout()).eval(), classifier())


@programs.sound
def a_mean_teacher_in_training_mode():
    student = with_dropout()
    teacher = copy.deepcopy(student)

    def follow():
        for mean, latest in zip(teacher.parameters(), student.parameters(), strict=True):
            mean.data.lerp_(latest.data, 0.1)

    distil(teacher, student, follow)


@programs.sound
def a_teacher_that_catches_up_after_an_epoch():
    student = with_dropout()
    teacher = copy.deepcopy(student)
    steps = itertools.count(1)
    distil(teacher, student, lambda: next(steps) % 16 or teacher.load_state_dict(student.state_dict()))


class Distiller(nn.Module):
    def __init__(self, teacher):
        super().__init__()
        self.teacher = teacher.requires_grad_(False)
        self.student = classifier()

    def forward(self, inputs):
        return self.student(inputs) - self.teacher(inputs)


@programs.notes(TRAINING, "Distiller.teacher teaches")
def a_teacher_inside_the_model():
    model = Distiller(with_dropout())
    train(model, adam(model.student), loss=lambda gaps, _: gaps.square().mean())


def learn_in_eval_mode(model):
    optimizer = adam(model.eval())
    for inputs, targets in shuffled():
        step(optimizer, F.cross_entropy(model(inputs), targets))


@programs.sound
def fine_tuning_with_frozen_normalization():
    model = train(with_statistics(), epochs=1)
    model[1].requires_grad_(False)
    learn_in_eval_mode(model)


@programs.fails(TRAINING)
def frozen_normalization_beside_dropout_that_is_off():
    model = train(classifier(nn.BatchNorm1d(24), nn.Dropout(0.2)), epochs=1)
    model[1].requires_grad_(False)
    learn_in_eval_mode(model)


@programs.fails(TRAINING)
def frozen_normalization_that_has_gathered_statistics_so_far():
    model = with_statistics()
    model[1].requires_grad_(False)
    learn_in_eval_mode(train(model, epochs=1))


@programs.fails(TRAINING)
def dropout_stays_off_after_a_sample_was_generated():
    def generate():
        with torch.no_grad():
            model(X[:1])

    model = with_dropout().eval()
    generate()
    learn_in_eval_mode(model)


def policy_gradient(policy):
    optimizer = adam(policy.eval())
    for _ in range(20):
        observations = torch.randn(64, 12)
        with torch.no_grad():
            actions = policy(observations).softmax(1).multinomial(1)[:, 0]
        rewards = (actions == observations[:, :4].argmax(1)).float() - 0.25
        step(optimizer, (F.cross_entropy(policy(observations), actions, reduction="none") * rewards).mean())


@programs.notes(TRAINING)
def a_policy_whose_dropout_is_always_off():
    policy_gradient(with_dropout())


@programs.fails(TRAINING)
def a_policy_whose_statistics_never_see_data():
    policy_gradient(with_statistics())


@programs.fails(TRAINING)
def dropout_stays_off_after_a_baseline():
    model = with_dropout()
    evaluate(model)
    learn_in_eval_mode(model)


@pytest.mark.parametrize("name", programs)
def test_what_is_found(name):
    programs.judge(name)
