"""Runs that begin well and then stop learning, and the sound ones that look like them."""

import copy

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from tests.watch.outcomes.helpers import STEPS, TRAINED, Programs, X, adam, classifier, evaluate, nothing, train

programs = Programs()
LASTS, FALLS = "outcome/training_lasts", "outcome/loss_falls"


def loop(model, learns, *, steps=lambda _: True, after_step=nothing, after_epoch=nothing, epochs=4, batch_size=16):
    optimizer = adam(model)
    step = 0
    for _ in range(epochs):
        for inputs, targets in DataLoader(TRAINED, batch_size, shuffle=True):
            loss = F.cross_entropy(model(inputs), targets)
            if learns(step):
                loss.backward()
                if steps(step):
                    optimizer.step()
                    optimizer.zero_grad()
            step += 1
            after_step(step)
        after_epoch()


def validate_within_epochs(after_validation):
    def after_step(step):
        if step % STEPS == 4:
            evaluate(model)
            after_validation(model)

    model = classifier()
    loop(model, lambda _: model.training, after_step=after_step, after_epoch=model.train)


@programs.fails(LASTS, "Sequential stayed in eval mode after an evaluation")
def each_epoch_ends_at_its_validation():
    validate_within_epochs(nothing)


@programs.sound
def training_goes_on_after_each_validation():
    validate_within_epochs(nn.Module.train)


@programs.fails(LASTS, "no backward pass or update: it has stayed in eval mode")
def only_the_first_epoch_is_in_training_mode():
    model = classifier()
    loop(model, lambda _: model.training, after_epoch=lambda: evaluate(model))


@programs.notes(LASTS, "with no backward pass or update")
def a_condition_that_holds_only_at_first():
    loop(classifier(), lambda step: step < 20)


@programs.notes(LASTS, "with backward passes and no update")
def an_optimizer_that_steps_only_in_the_first_epoch():
    loop(classifier(), lambda _: True, steps=lambda step: step < STEPS)


@programs.notes(LASTS, "with no backward pass or update")
def a_training_step_that_returns_nothing_after_a_while():
    class Task(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = classifier()

        def training_step(self, batch):
            loss = F.cross_entropy(self.net(batch[0]), batch[1])
            if self.current_epoch == 0:
                self.manual_backward(loss)
                self.optimizers().step()
                self.optimizers().zero_grad()

        def configure_optimizers(self):
            return adam(self)

    task = Task()
    task.automatic_optimization = False
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    pl.Trainer(max_epochs=3, accelerator="cpu", **quiet).fit(task, DataLoader(TRAINED, 16, shuffle=True))


@programs.sound
def a_warm_up_without_updates():
    loop(classifier(), lambda step: step > 2 * STEPS)


@programs.sound
def ever_more_batches_are_skipped():
    loop(classifier(), lambda step: step < 4 * STEPS and step % (1 + step // STEPS) == 0, epochs=7)


@programs.sound
def training_and_resting_in_turns():
    loop(classifier(), lambda step: step // (2 * STEPS) % 2 == 0, epochs=8)


@programs.sound
def one_update_for_several_epochs():
    loop(classifier(), lambda _: True, steps=lambda step: step % (3 * STEPS) == 3 * STEPS - 1, epochs=8)


@programs.sound
def the_training_set_is_scored_several_times_with_gradients_on():
    model = train().eval()
    for _ in range(3):
        evaluate(model)
        for inputs, _ in DataLoader(TRAINED, 16):
            model(inputs)


@programs.sound
def one_loop_trains_and_scores_the_training_set():
    model = classifier()
    optimizer = adam(model)
    for trains in [True, False] * 3:
        model.train(trains)
        for inputs, targets in DataLoader(TRAINED, 16, shuffle=True):
            loss = F.cross_entropy(model(inputs), targets)
            if trains:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        evaluate(model)


@programs.sound
def the_end_of_each_pass_is_held_out():
    model = classifier()
    optimizer = adam(model)
    for _ in range(3):
        for index, (inputs, targets) in enumerate(DataLoader(TRAINED, 8)):
            with torch.set_grad_enabled(index < 16):
                loss = F.cross_entropy(model.train(index < 16)(inputs), targets)
            if index < 16:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()


@programs.sound
def batch_statistics_are_measured_anew():
    model = train(classifier(nn.BatchNorm1d(24)))
    for _ in range(3):
        torch.optim.swa_utils.update_bn(DataLoader(TRAINED, 16), model)


@programs.notes(LASTS, "no weight has changed in the last", "although it has gradients and a rate")
def old_weights_are_put_back_for_good():
    def put_back(_, args, __):
        kept.append(copy.deepcopy(model.state_dict()))
        if len(kept) > 24:
            model.load_state_dict(kept[23])

    model = classifier()
    kept = []
    optimizer = adam(model)
    optimizer.register_step_post_hook(put_back)
    train(model, optimizer, epochs=5)


@programs.sound
def a_fit_that_converges_to_the_last_digit():
    torch.manual_seed(0)
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    for _ in range(150):
        optimizer.zero_grad()
        F.mse_loss(model(X[:, :2]), X[:, 2:3]).backward()
        optimizer.step()


@programs.sound
def one_of_two_optimizers_has_done_its_part():
    model = classifier()
    optimizers = [adam(model[0]), adam(model[2])]
    for epoch in range(6):
        for inputs, targets in DataLoader(TRAINED, 16, shuffle=True):
            features = model[:2](inputs)
            F.cross_entropy(model[2](features.detach() if epoch else features), targets).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()


class Residual(nn.Sequential):
    def forward(self, inputs):
        return inputs + super().forward(inputs)


def branch(bias, activation):
    block = Residual(nn.Linear(24, 24), activation, nn.Linear(24, 24))
    nn.init.constant_(block[0].bias, bias)
    return block


@programs.notes(FALLS, "Sequential.1.1 has given one result", "dead")
def a_branch_is_dead():
    train(classifier(branch(-50, nn.ReLU(inplace=True))))


@programs.notes(FALLS, "Sequential has given one result for all samples")
def a_layer_scales_its_input_to_nothing():
    class Faint(nn.Module):
        def forward(self, inputs):
            return 1 + inputs * 1e-7

    train(classifier(Faint()))


@programs.sound
def a_head_that_starts_at_zero():
    model = classifier()
    nn.init.zeros_(model[2].weight)
    train(model, adam(model, 1e-4))


@programs.sound
def a_layer_in_which_few_units_fire():
    train(classifier(branch(-0.7, nn.ReLU())))


@programs.sound
def a_table_of_positions_and_a_learned_spread():
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows = nn.Embedding(1, 12)
            self.squash = nn.Tanh()

        def forward(self, inputs):
            return self.squash(self.rows(torch.zeros(len(inputs), dtype=torch.long)))

    table = Table()
    model = classifier()
    optimizer = torch.optim.Adam([*table.parameters(), *model.parameters()], 0.01)
    for _ in range(3):
        for inputs, targets in DataLoader(TRAINED, 16, shuffle=True):
            F.cross_entropy(model(inputs + table(inputs)), targets).backward()
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("name", programs)
def test_just_what_is_amiss_is_found(name):
    programs.judge(name)
