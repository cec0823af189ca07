"""The samples that train and evaluate, and the random numbers behind them."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    Subset,
    TensorDataset,
    default_collate,
    get_worker_info,
)

from tests.watch.outcomes.helpers import (
    HELD_OUT,
    TRAINED,
    Programs,
    X,
    Y,
    adam,
    classifier,
    evaluate,
    train,
)

programs = Programs()
DRAWS, ORDER, HELD = "samples/random_draws", "samples/order", "samples/held_out"
SHARED = random.Random(0)


class Noisy(Dataset):
    def __init__(self, draw, samples=TRAINED):
        self.draw, self.samples = draw, samples
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        inputs, target = self.samples[index]
        return inputs + 0.1 * self.draw(self, index), target


def in_workers(draw, *, workers=2, start="fork", epochs=2, **options):
    loader = DataLoader(Noisy(draw), 32, shuffle=True, num_workers=workers, multiprocessing_context=start, **options)
    train(loader=loader, epochs=epochs)


def from_its_generator(dataset, _):
    return dataset.generator.random()


def part(start, end):
    return TensorDataset(X[start:end], Y[start:end])


def folds(new_model):
    model = classifier()
    for start in (0, 128, 256):
        model = new_model(model)
        rest = [index for index in range(384) if not start <= index < start + 128]
        train(model, loader=DataLoader(Subset(part(0, 384), rest), 16, shuffle=True), epochs=2)
        val_loader = DataLoader(part(start, start + 128), 32)
        evaluate(model, val_loader)


@programs.sound
def the_global_generators():
    in_workers(lambda *_: np.random.rand() + random.random() + torch.rand(()).item())


@programs.sound
def a_generator_that_each_worker_seeds():
    def seed(_):
        get_worker_info().dataset.generator = np.random.default_rng(torch.initial_seed())

    in_workers(from_its_generator, worker_init_fn=seed)


@programs.sound
def seeding_by_the_index():
    in_workers(lambda _, index: SHARED.seed(index) or SHARED.random())


@programs.sound
def one_worker_that_persists():
    in_workers(from_its_generator, workers=1, persistent_workers=True)


@programs.fails(DRAWS, "draw the same numbers from the generator `generator`")
def a_generator_in_the_dataset():
    in_workers(from_its_generator)


@programs.fails(DRAWS, "draw the same numbers from the generator `generator`")
def a_generator_that_is_sent_to_spawned_workers():
    in_workers(from_its_generator, start="spawn", epochs=1)


@programs.fails(DRAWS, "the generator `state`")
def a_generator_in_a_class():
    class Jitter:
        state = np.random.RandomState(0)

        def __call__(self, *_):
            return self.state.rand()

    in_workers(Jitter())


@programs.fails(DRAWS, "the generator `SHARED`")
def a_generator_in_the_module():
    in_workers(lambda *_: SHARED.random())


@programs.fails(DRAWS, "as in the last epoch")
def one_worker_that_starts_from_the_same_copy():
    in_workers(from_its_generator, workers=1)


@programs.fails(DRAWS, "NumPy's global generator as in the last epoch")
def seeding_by_the_workers_number():
    in_workers(lambda *_: np.random.rand(), worker_init_fn=np.random.seed)


@programs.fails(ORDER, "shuffled just as in the epoch before")
def seeding_in_each_validation():
    train(after_epoch=lambda: torch.manual_seed(1))


@programs.sound
def the_same_seed_for_two_models():
    train(epochs=1)
    train(epochs=1)


@programs.sound
def no_shuffle_of_mixed_samples():
    train(loader=DataLoader(TRAINED, 16))


@programs.notes(ORDER, "sorted by their label")
def no_shuffle_of_sorted_samples():
    train(loader=DataLoader(TensorDataset(X[Y.argsort()], Y.sort().values), 16))


@programs.notes(ORDER, "the same 1 sample again and again")
def a_dataset_that_ignores_the_index():
    train(loader=DataLoader([TRAINED[0]] * 64, 8), epochs=1)


@programs.notes(ORDER, "have 2 of their 16 samples")
def a_collate_function_that_drops_samples():
    train(loader=DataLoader(TRAINED, 16, collate_fn=lambda samples: default_collate(samples[:2])))


@programs.sound
def scoring_the_training_set_and_all_data():
    model = train()
    for samples in (TRAINED, part(0, 64), part(0, 384), HELD_OUT):
        evaluate(model, DataLoader(samples, 32))


@programs.sound
def few_possible_inputs():
    bits = (X[:, :5] > 0).long()
    model = nn.Sequential(nn.EmbeddingBag(2, 4))
    train(model, loader=DataLoader(TensorDataset(bits[:256], Y[:256]), 16))
    val_loader = DataLoader(TensorDataset(bits[256:], Y[256:]), 16)
    evaluate(model, val_loader)


@programs.sound
def a_new_model_for_each_fold():
    folds(lambda _: classifier())


@programs.sound
def a_model_that_is_reset_for_each_fold():
    folds(lambda model: model.apply(lambda layer: getattr(layer, "reset_parameters", int)()))


@programs.notes(HELD, "128 of 128 samples")
def one_model_for_all_folds():
    folds(lambda model: model)


@programs.notes(HELD, "128 of 128 samples that were evaluated from the tensor that Sequential was given")
def one_model_for_folds_that_are_scored_without_a_loader():
    model = classifier()
    for start in (0, 128):
        rest = [index for index in range(384) if not start <= index < start + 128]
        train(model, loader=DataLoader(Subset(part(0, 384), rest), 16, shuffle=True), epochs=2).eval()
        with torch.no_grad():
            model(X[start : start + 128])


@programs.sound
def one_task_after_another():
    model = classifier()
    for start in (0, 128):
        train(model, loader=DataLoader(part(start, start + 128), 16, shuffle=True), epochs=1)
        evaluate(model, DataLoader(part(0, 128), 32))


@programs.fails(HELD, "56 of 184 samples that were evaluated")
def splits_that_overlap():
    test_loader = DataLoader(part(200, 384), 32)
    evaluate(train(), test_loader)


@programs.notes(HELD, "this loader was never read")
def validating_on_the_training_loader():
    _val_loader = DataLoader(HELD_OUT, 32)
    evaluate(train(), DataLoader(TRAINED, 32))


@programs.notes(HELD, "which is named as held out")
def training_in_both_phases():
    loaders = {
        "train": DataLoader(TRAINED, 16, shuffle=True),
        "val": DataLoader(HELD_OUT, 16),
    }
    model = classifier()
    optimizer = adam(model)
    for loader in loaders.values():
        train(model, optimizer, loader=loader, epochs=1)


@programs.sound
def scoring_one_held_out_batch_now_and_then():
    model = classifier()
    test_batches = iter(DataLoader(HELD_OUT, 16))

    def score():
        evaluate(model, [next(test_batches)])

    train(model, after_epoch=score)


@programs.notes(HELD, "in evaluation, and had a mean of")
def inputs_that_are_not_normalized():
    evaluate(train(), DataLoader(TensorDataset(X[256:] * 60 + 128, Y[256:]), 32))


@programs.notes(HELD, "as with a random augmentation")
def an_augmented_validation():
    model = classifier()
    loader = DataLoader(Noisy(lambda *_: torch.randn(12), HELD_OUT), 32)
    train(model, after_epoch=lambda: evaluate(model, loader))


class Augmented(Dataset):
    def __init__(self, rows, noise):
        self.inputs = X[rows].numpy().copy()
        self.labels = (torch.arange(len(self.inputs)) % 4).tolist()
        self.noise = noise

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return torch.from_numpy(self.inputs[index]) + self.noise * torch.randn(12), self.labels[index]


def on_two_datasets(trained, tested):
    test_loader = DataLoader(tested, 32)
    evaluate(train(loader=DataLoader(trained, 16, shuffle=True), epochs=1), test_loader)


@programs.notes(HELD, "128 of the 128 samples")
def a_test_set_that_is_the_training_set_without_augmentation():
    on_two_datasets(Augmented(slice(128), 0.1), Augmented(slice(128), 0))


@programs.sound
def a_test_set_with_only_the_size_and_labels_of_the_training_set():
    on_two_datasets(Augmented(slice(128), 0.1), Augmented(slice(128, 256), 0))


@programs.sound
def one_split_of_two_datasets_with_their_own_transforms():
    on_two_datasets(Subset(Augmented(slice(384), 0.1), range(256)), Subset(Augmented(slice(384), 0), range(256, 384)))


@programs.notes(HELD, "56 of the 184 samples")
def two_splits_of_two_datasets_with_their_own_transforms():
    on_two_datasets(Subset(Augmented(slice(384), 0.1), range(256)), Subset(Augmented(slice(384), 0), range(200, 384)))


class Files(Dataset):
    def __init__(self, folder, noise):
        self.folder = folder
        self.names = [f"{number}.png" for number in range(128)]
        self.noise = noise

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        row = index + 128 * (self.folder == "test")
        return X[row] + self.noise * torch.randn(12), Y[row]


@programs.sound
def files_of_the_same_names_in_two_folders():
    on_two_datasets(Files("train", 0.1), Files("test", 0))


@programs.notes(HELD, "128 of the 128 samples")
def files_of_one_folder():
    on_two_datasets(Files("train", 0.1), Files("train", 0))


@pytest.mark.parametrize("name", programs)
def test_just_what_is_amiss_is_found(name):
    programs.judge(name)
