"""What a program sets, freezes or computes to no effect, and the samples that it never reaches."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, Sampler, TensorDataset, WeightedRandomSampler

from tests.watch.outcomes.helpers import HELD_OUT, TRAINED, Programs, X, Y, adam, classifier, evaluate, train

programs = Programs()
TAKE, MODE, KEPT = "effects/changes_take", "effects/training_mode", "state/optimizer_kept"
ONCE, HELD = "fetch/samples_once", "samples/held_out"


def scheduled(change):
    model = classifier()
    optimizer = adam(model)
    rates = iter([0.008, 0.006, 0.004, 0.002])
    train(model, optimizer, epochs=4, after_epoch=lambda: change(optimizer, next(rates)))


@programs.fails(TAKE, "does not read the attribute `lr`", "stayed at 0.01")
def a_rate_on_the_optimizer():
    scheduled(lambda optimizer, rate: setattr(optimizer, "lr", rate))


@programs.fails(TAKE, '`defaults["lr"]`')
def a_rate_in_the_defaults():
    scheduled(lambda optimizer, rate: optimizer.defaults.update(lr=rate))


@programs.sound
def a_copy_of_the_rate_for_logging():
    scheduled(lambda optimizer, rate: optimizer.param_groups[0].update(lr=rate, learning_rate=rate))


@programs.notes(TAKE, "the key `weight_decay_rate` of a group")
def a_decay_under_another_name():
    model = classifier()
    train(model, torch.optim.Adam([{"params": model.parameters(), "weight_decay_rate": 0.1}], 0.01), epochs=1)


@programs.sound
def groups_with_their_own_keys_and_rates():
    model = classifier()
    train(model, torch.optim.Adam([{"params": model.parameters(), "lr": 0.01, "lr_scale": 2, "name": "a"}]), epochs=1)


@programs.notes(TAKE, "`requires_grad = False` on Sequential.0 is only")
def freezing_a_module_by_an_attribute():
    model = classifier()
    model[0].requires_grad = False
    train(model, epochs=1)


@programs.notes(TAKE, "`require_grad = False` on Sequential.0.weight")
def freezing_with_a_misspelt_flag():
    model = classifier()
    model[0].weight.require_grad = False
    train(model, epochs=1)


@programs.sound
def a_module_that_remembers_that_it_is_frozen():
    model = classifier()
    model[0].requires_grad_(False).requires_grad = False
    train(model, epochs=1)


def clip_in_vain(model):
    for parameter in model.parameters():
        parameter.grad.data.clamp(-1, 1)


def clip(model):
    for parameter in model.parameters():
        parameter.grad.clamp_(-1, 1)
        parameter.grad = parameter.grad.clamp(-1, 1)
        torch.clamp(parameter.grad, -1, 1, out=parameter.grad)


@programs.notes(TAKE, "`parameter.grad.data.clamp` returns a new tensor")
def clipping_by_hand_that_does_nothing():
    model = classifier()
    train(model, epochs=1, before_step=lambda: clip_in_vain(model))


@programs.sound
def clipping_by_hand():
    model = classifier()
    train(model, epochs=1, before_step=lambda: clip(model))


def clip_norm(parameters):
    norm = sum(parameter.grad.square().sum() for parameter in parameters).sqrt()
    for parameter in parameters:
        parameter.grad /= norm.clamp(min=1)


def clipping(make):
    model = classifier()
    optimizer = adam(model)
    for x, y in DataLoader(TRAINED, 16):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        make(model)
        optimizer.step()


def clip_generator(model):
    clip_norm(model.parameters())


def clip_list(model):
    clip_norm(list(model.parameters()))
    parameters = model.parameters()
    if model.training:
        for parameter in parameters:
            parameter.grad.clamp_(-1, 1)
    else:
        for parameter in parameters:
            parameter.grad.zero_()


@programs.notes(TAKE, "`parameters` is a generator of parameters that has been used up")
def clipping_that_spends_its_generator_on_the_norm():
    clipping(clip_generator)


@programs.sound
def clipping_a_list_and_a_generator_for_either_branch():
    clipping(clip_list)


@programs.notes(TAKE, "`weights` is a generator")
def a_generator_from_before_the_loop():
    model = classifier()
    weights = model.parameters()
    for _ in range(2):
        train(model, torch.optim.SGD(model.parameters(), 0.1), epochs=1)
        for parameter in weights:
            parameter.data.clamp_(-1, 1)


class Masking(nn.Module):
    def forward(self, x):
        return self.masked(x)

    def masked(self, x):
        x.masked_fill(x < -1, 0)
        return x


@programs.notes(TAKE, "`x.masked_fill` returns a new tensor")
def a_mask_that_is_not_applied():
    train(classifier(Masking()), epochs=1)


def with_backbone():
    return classifier(nn.Sequential(nn.Linear(24, 24), nn.Dropout(0.1)).requires_grad_(False))


@programs.notes(MODE, "Sequential.1 was frozen and put in eval mode here")
def a_frozen_part_whose_dropout_comes_on():
    model = with_backbone()
    model[1].eval()
    train(model, epochs=1)


@programs.notes(MODE, "batch statistics on again")
def frozen_statistics_that_come_on():
    model = classifier(nn.BatchNorm1d(24))
    model[1].eval()
    train(model, epochs=1)


@programs.sound
def a_frozen_part_that_is_kept_in_eval_mode():
    model = with_backbone()
    model.train = lambda: (nn.Module.train(model), model[1].eval())
    train(model, epochs=2)


@programs.sound
def a_frozen_part_that_is_in_eval_mode_only_to_evaluate():
    model = with_backbone()
    train(model, epochs=2, after_epoch=lambda: (model[1].eval(), evaluate(model)))


@programs.notes(KEPT, "Adam was made anew for the same weights, in each of 3 epochs")
def an_optimizer_for_each_epoch():
    model = classifier()
    for _ in range(3):
        train(model, epochs=1)


@programs.fails(KEPT, "in each of 16 steps")
def an_optimizer_for_each_step():
    model = classifier()
    for batch in DataLoader(TRAINED, 16):
        train(model, loader=[batch], epochs=1)


@programs.sound
def plain_descent_with_an_optimizer_for_each_epoch():
    model = classifier()
    for _ in range(3):
        train(model, torch.optim.SGD(model.parameters(), 0.1), epochs=1)


@programs.sound
def rounds_that_start_from_loaded_weights():
    model, server = classifier(), classifier()
    for _ in range(3):
        model.load_state_dict(server.state_dict())
        train(model, epochs=1)
        server.load_state_dict(model.state_dict())


@programs.sound
def a_model_for_each_optimizer():
    for _ in range(4):
        train(epochs=1)


def guarded(inputs):
    model = classifier()
    optimizer = adam(model)
    for x, y in DataLoader(TensorDataset(inputs, Y), 16):
        loss = F.cross_entropy(model(x), y)
        if not loss.isnan():
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


@programs.notes("outcome/finite", "16 of an epoch's 24 batches got no backward pass")
def a_guard_that_skips_most_batches():
    guarded(X.index_fill(0, torch.arange(23, 384, 24), torch.nan))


@programs.sound
def a_guard_that_skips_one_batch():
    guarded(X.index_fill(0, torch.tensor([40]), torch.nan))


class Drawing(Sampler):
    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        return iter(self.draw().tolist())


def sampled(sampler):
    train(loader=DataLoader(TRAINED, 16, sampler=sampler))


@programs.notes(ONCE, "Drawing reached only 192 of the 256 samples")
def a_sampler_with_too_short_a_range():
    sampled(Drawing(lambda: torch.randperm(192)))


@programs.sound
def a_sampler_of_other_samples_each_epoch():
    sampled(Drawing(lambda: torch.randperm(256)[:64]))


@programs.sound
def a_sampler_that_leaves_the_rest_for_validation():
    model = train(loader=DataLoader(TRAINED, 16, sampler=Drawing(lambda: torch.randperm(192))))
    evaluate(model, DataLoader(TRAINED, 16, sampler=range(192, 256)))


@programs.notes(ONCE, "WeightedRandomSampler reached only 4 of the 256")
def weights_for_classes_in_place_of_samples():
    sampled(WeightedRandomSampler(1 / Y.bincount(), 256))


@programs.sound
def weights_for_samples():
    sampled(WeightedRandomSampler((1 / Y.bincount())[Y[:256]], 256))


@programs.notes(ONCE, "the same last 56 of 256 samples")
def the_same_samples_dropped_in_each_epoch():
    train(loader=DataLoader(TRAINED, 100, drop_last=True))


@programs.sound
def other_samples_dropped_in_each_epoch():
    evaluate(
        train(loader=DataLoader(TRAINED, 100, shuffle=True, drop_last=True)), DataLoader(HELD_OUT, 32, drop_last=True)
    )


@programs.notes(HELD, "leaves out 28 of its 128 samples")
def an_evaluation_that_drops_samples():
    evaluate(train(epochs=1), DataLoader(HELD_OUT, 50, drop_last=True))


@programs.notes(HELD, "with replacement")
def an_evaluation_with_a_weighted_sampler():
    evaluate(train(epochs=1), DataLoader(HELD_OUT, 32, sampler=WeightedRandomSampler(torch.ones(128), 128)))


def scaling_in_the_loop(factor):
    model = classifier()
    optimizer = adam(model)
    for x, y in DataLoader(TRAINED, 16):
        optimizer.zero_grad()
        F.cross_entropy(model(x / 8), y).backward()
        optimizer.step()
    with torch.no_grad():
        for x, _ in DataLoader(HELD_OUT, 32):
            model.eval()(x / factor)


@programs.notes(HELD, "Sequential is given a mean of")
def a_loop_that_scales_only_the_training_batches():
    scaling_in_the_loop(1)


@programs.sound
def a_loop_that_scales_all_batches():
    scaling_in_the_loop(8)


def scaling_a_second_input(factor):
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = classifier()

        def forward(self, places, colours):
            return self.network(places + colours)

    def twice(samples):
        return torch.utils.data.default_collate(samples * 2)

    model = Both()
    optimizer = adam(model)
    for x, y in DataLoader(TRAINED, 16, collate_fn=twice):
        optimizer.zero_grad()
        F.cross_entropy(model(x, x.sigmoid()), y).backward()
        optimizer.step()
    with torch.no_grad():
        for x, _ in DataLoader(HELD_OUT, 32):
            model.eval()(x, x.sigmoid() * factor)


@programs.notes(HELD, "Both is given a mean of 1")
def a_second_input_in_raw_units():
    scaling_a_second_input(255)


@programs.sound
def a_second_input_that_is_a_little_larger():
    scaling_a_second_input(4)


class ScaledInPlace(Dataset):
    def __init__(self):
        self.inputs = X.clone()

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index].div_(4), Y[index]


@programs.notes(HELD, "in one epoch", "in the next")
def samples_that_are_scaled_again_in_each_epoch():
    train(loader=DataLoader(ScaledInPlace(), 16, shuffle=True), epochs=2)


class Encoded(Dataset):
    def __init__(self):
        self.columns = {"inputs": X, "targets": Y}

    def __len__(self):
        return len(self.columns)

    def __getitem__(self, index):
        return X[index], Y[index]


class Windows(Encoded):
    def __len__(self):
        return len(self.columns["inputs"]) // 8


@programs.notes(ONCE, "`__len__` gives 2", "tables of 384 rows")
def a_length_that_counts_keys():
    train(loader=DataLoader(Encoded(), 16))


@programs.sound
def a_length_that_counts_windows():
    train(loader=DataLoader(Windows(), 16))


@programs.sound
def a_frozen_copy_that_training_never_calls():
    model = classifier()
    model[0].average = nn.Sequential(nn.Linear(24, 24), nn.Dropout(0.1)).requires_grad_(False).eval()
    train(model, epochs=1)


class Building(nn.Module):
    def forward(self, x):
        return x + nn.Linear(24, 24)(x)


@programs.notes("effects/parameters_optimized", "each step makes a parameter of shape (24, 24)")
def a_layer_that_is_made_in_forward():
    train(classifier(Building()), epochs=1)


@pytest.mark.parametrize("name", programs)
def test_just_what_is_amiss_is_found(name):
    programs.judge(name)
