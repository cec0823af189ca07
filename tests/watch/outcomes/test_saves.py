"""Files that lack what was trained, and `safetensors` files."""

import copy
import io

import pytest
import torch
from safetensors.torch import load_file, load_model, save_file
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from tests.watch.outcomes.helpers import Programs, X, Y, adam, classifier, evaluate, train

programs = Programs()
SAVED, LOADED = "state/weights_saved", "state/weights_loaded"


def save(contents):
    torch.save(contents, io.BytesIO())


def train_a_copy(after_epoch):
    model = classifier()
    trained = copy.deepcopy(model)
    train(trained, after_epoch=lambda: after_epoch(model, trained))


@programs.fails(SAVED, "Sequential was saved with the weights that training began with")
def a_copy_is_trained_and_the_original_saved():
    train_a_copy(lambda model, _: save({"model": model.state_dict()}))


@programs.fails(SAVED, "weights that training began with")
def the_original_is_saved_whole():
    train_a_copy(lambda model, _: save(model))


@programs.fails(SAVED, "weights that training began with")
def the_original_is_saved_as_safetensors():
    train_a_copy(lambda model, _: save_file(model.state_dict(), "model.safetensors"))


@programs.fails(SAVED, "weights that training began with")
def the_copy_has_another_layout_in_memory():
    model = nn.Sequential(nn.Unflatten(1, (3, 2, 2)), nn.Conv2d(3, 4, 2), nn.Flatten())
    trained = copy.deepcopy(model).to(memory_format=torch.channels_last)
    train(trained, after_epoch=lambda: save(model.state_dict()))


@programs.notes(SAVED, "weights that training began with")
def a_state_from_before_training_is_saved_once():
    model = classifier()
    state = copy.deepcopy(model.state_dict())
    train(model)
    save(state)


@programs.notes(SAVED, "those of a new model")
def a_new_model_is_made_for_saving():
    train_a_copy(lambda *_: save(nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 4)).state_dict()))


@programs.sound
def a_reference_in_a_file_beside_the_trained_one():
    train_a_copy(lambda model, trained: [save(model.state_dict()), save_file(trained.state_dict(), "a.safetensors")])


@programs.sound
def a_reference_in_one_file_with_the_trained_one():
    train_a_copy(lambda model, trained: save({"a": model.state_dict(), "b": trained.state_dict()}))


@programs.sound
def the_first_weights_are_kept_for_rewinding():
    train_a_copy(lambda model, _: save({"initial": model.state_dict()}))


def keep_the_best(is_better, targets=Y[256:]):
    model = classifier()
    loader = DataLoader(TensorDataset(X[256:], targets), 32)
    losses = []

    @torch.no_grad()
    def validate():
        model.eval()
        loss = sum(F.cross_entropy(model(x), y).item() for x, y in loader)
        if all(is_better(loss, earlier) for earlier in losses):
            save(model.state_dict())
        losses.append(loss)

    train(model, epochs=4, after_epoch=validate)


@programs.notes(SAVED, "only as it was at its first evaluation", "its accuracy rose")
def the_highest_loss_is_kept():
    keep_the_best(float.__gt__)


@programs.notes(SAVED, "only as it was at its first evaluation", "its loss fell")
def a_regression_is_saved_after_its_first_epoch_alone():
    model = nn.Sequential(classifier(), nn.Linear(4, 1), nn.Flatten(0))
    held_out = DataLoader(TensorDataset(X[256:], X[256:, 0]), 32)
    epochs = iter(range(4))

    @torch.no_grad()
    def validate():
        for x, y in held_out:
            F.mse_loss(model.eval()(x), y)
        if next(epochs) % 10 == 0:
            save(model.state_dict())

    train(
        model,
        loss=F.mse_loss,
        loader=DataLoader(TensorDataset(X[:256], X[:256, 0]), 16),
        epochs=4,
        after_epoch=validate,
    )


@programs.sound
def the_lowest_loss_is_kept():
    keep_the_best(float.__lt__)


@programs.sound
def the_first_evaluation_is_the_best():
    keep_the_best(float.__lt__, Y[256:].flip(0))


@programs.sound
def an_early_copy_stays_the_best():
    kept = []
    train_a_copy(lambda _, trained: [kept.append(copy.deepcopy(trained)), save(kept[0].state_dict())])


@programs.sound
def a_slow_average_in_half_precision():
    def average(model, trained):
        for slow, fast in zip(model.parameters(), trained.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.01)
        save({name: tensor.half() for name, tensor in model.state_dict().items()})

    train_a_copy(average)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(24, 24).requires_grad_(False)
        self.lora = nn.Sequential(nn.Linear(24, 2, bias=False), nn.Linear(2, 24, bias=False))

    def forward(self, inputs):
        return self.base(inputs) + self.lora(inputs)


def adapters_of(model):
    return {name: tensor for name, tensor in model.state_dict().items() if "lora" in name}


def with_adapters():
    model = classifier(Adapted())
    model[0].requires_grad_(False)
    return model


@programs.notes(SAVED, "Sequential.3 was trained", "in no file")
def adapters_without_the_trained_head():
    model = train(with_adapters())
    save(adapters_of(model))


@programs.sound
def adapters_that_are_all_that_was_trained():
    model = with_adapters()
    model[3].requires_grad_(False)
    save(adapters_of(train(model)))


@programs.sound
def the_head_in_a_file_of_its_own():
    model = train(with_adapters())
    save(adapters_of(model))
    save({"w": model[3].weight, "b": model[3].bias})


@programs.sound
def an_encoder_without_its_head():
    model = train()
    save(model[0].state_dict())


@programs.notes(SAVED, "Sequential.2 was trained")
def a_checkpoint_with_the_optimizer_of_a_part_that_it_lacks():
    model = classifier()
    optimizer = adam(model)
    train(model, optimizer)
    save({"encoder": model[0].state_dict(), "optimizer": optimizer.state_dict()})


@programs.sound
def the_optimizer_in_a_file_of_its_own():
    model = classifier()
    optimizer = adam(model)
    train(model, optimizer)
    save(optimizer.state_dict())
    save(model.state_dict())


@programs.notes(SAVED, "Sequential.1.layers was trained")
def layers_in_a_plain_list():
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = [nn.Linear(24, 24, bias=False)]

        def forward(self, inputs):
            return self.layers[0](inputs)

    model = classifier(Stack())
    train(model, torch.optim.Adam([*model.parameters(), *model[1].layers[0].parameters()], 0.01))
    save(model.state_dict())


def pretrained_file():
    save_file({name: torch.randn_like(tensor) for name, tensor in classifier().state_dict().items()}, "a.safetensors")
    return "a.safetensors"


@programs.notes(LOADED, "this file has weights for Sequential, which never got them")
def a_safetensors_file_is_read_and_not_loaded():
    model = classifier()
    model.state_dict().update(load_file(pretrained_file()))
    evaluate(model)


@programs.sound
def a_safetensors_file_is_loaded():
    model = classifier()
    load_model(model, pretrained_file())
    evaluate(model)
    evaluate(classifier())


@programs.sound
def a_safetensors_file_is_copied_by_hand():
    model = classifier()
    for name, tensor in load_file(pretrained_file()).items():
        model.get_parameter(name).data.copy_(tensor)
    evaluate(model)


@pytest.mark.parametrize("name", programs)
def test_just_what_is_amiss_is_found(name):
    programs.judge(name)
