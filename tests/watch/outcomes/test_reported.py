"""What a program reports, against what the watcher has measured. The sums are made where no reading of source helps."""

import logging
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from tests.watch.outcomes.helpers import Programs, adam

REPORTED = "scores/reported"
programs = Programs()
_generator = torch.Generator().manual_seed(0)
X = torch.randn(600, 12, generator=_generator)
Y = (X @ torch.randn(12, 12, generator=_generator) + torch.randn(600, 12, generator=_generator)).argmax(1)
TRAINED, HELD_OUT, TESTED = (TensorDataset(X[rows], Y[rows]) for rows in torch.arange(600).split([320, 170, 110]))


class Scored(NamedTuple):
    """Each has a value for each batch."""

    losses: torch.Tensor
    hits: torch.Tensor
    sizes: torch.Tensor

    @property
    def loss(self):
        return ((self.losses * self.sizes).sum() / self.sizes.sum()).item()

    @property
    def accuracy(self):
        return (self.hits.sum() / self.sizes.sum()).item()


def score(model, loader, optimizer=None, **options):
    def score_batch(inputs, targets):
        scores = model(inputs)
        loss = F.cross_entropy(scores, targets, **options)
        if optimizer is not None:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.item(), (scores.argmax(1) == targets).sum().item(), len(targets)

    model.train(optimizer is not None)
    with torch.set_grad_enabled(optimizer is not None):
        return Scored(*torch.tensor([score_batch(*batch) for batch in loader]).T)


def network(outputs=12):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, outputs))


def epochs(count=4, held_out=None, model=None, **options):
    """Yield the scores of each epoch's training and evaluation."""
    model = model or network()
    optimizer = adam(model)
    loader = DataLoader(TRAINED, 16, shuffle=True)
    held_out = held_out or DataLoader(HELD_OUT, 32)
    for _ in range(count):
        yield score(model, loader, optimizer, **options), score(model, held_out, **options)


@programs.fails(REPORTED, "`val_acc`", "divided by the 320 samples of another set, and not by its own 170")
def hits_divided_by_the_training_set():
    for _, held in epochs():
        print(f"val_acc: {100 * held.hits.sum() / len(TRAINED):.2f}%")


@programs.fails(REPORTED, "320 samples of another set")
def the_same_without_loaders():
    model = network()
    optimizer = adam(model)
    for _ in range(4):
        trained = score(model, zip(X[:320].split(16), Y[:320].split(16), strict=True), optimizer)
        print("accuracy", trained.accuracy)
        held = score(model, zip(X[320:].split(40), Y[320:].split(40), strict=True))
        print("validation accuracy", held.hits.sum() / 320)


@programs.notes(REPORTED, "320 samples of another set")
def a_name_that_may_mean_the_other_set():
    for _, held in epochs():
        print(f"robust accuracy: {100 * held.hits.sum() / len(TRAINED):.2f}%")


@programs.notes(REPORTED, "the 20 batches of another loader")
def a_loss_divided_by_the_training_loader_in_a_log():
    logger = logging.Logger("run")
    logger.addHandler(logging.StreamHandler())
    for _, held in epochs():
        logger.info("epoch %d | valid loss %.3f", 1, held.losses.sum().item() / 20)


@programs.notes(REPORTED, "dataset's 170 samples, though the pass had 96")
def a_part_divided_by_the_whole():
    for _, held in epochs(held_out=DataLoader(HELD_OUT, 32, sampler=SubsetRandomSampler(range(96)))):
        print({"val_loss": (held.losses * held.sizes).sum().item() / len(HELD_OUT)})


@programs.notes(REPORTED, "adds up each batch's mean, and divides by the samples")
def means_divided_by_samples():
    for trained, _ in epochs():
        print(f"Train Loss: {trained.losses.sum() / 320:.4f}")


@programs.notes(REPORTED, "counts each batch as 16 samples")
def the_other_loaders_batch_size():
    for _, held in epochs():
        print(f"val loss={held.losses.sum() * 16 / 170:.4f}")


@programs.notes(REPORTED, "only the last of 6 batches")
def the_last_batch():
    for _, held in epochs():
        print(f"Test set: Average loss: {held.losses[-1]:.4f}, Accuracy: {held.hits.sum():.0f}/170")


@programs.notes(REPORTED, "one batch too few")
def the_last_index():
    for _, held in epochs():
        print(f"val loss {held.losses.sum() / 5:.4f}")


@programs.notes(REPORTED, "totals of earlier passes")
def a_meter_that_is_never_reset():
    so_far = []
    for _, held in epochs(5):
        so_far.append(held.accuracy)
        print(f"val acc {sum(so_far) / len(so_far):.4f}")


@programs.notes(REPORTED, "totals of earlier passes")
def a_total_that_starts_from_the_last_mean():
    mean = 0
    for _, held in epochs():
        mean = (mean + held.losses.sum()) / 6
        print(f"val loss {mean:.4f}")


@programs.notes(REPORTED, "both training and evaluation")
def one_meter_for_both():
    for trained, held in epochs():
        print(f"val loss {torch.cat([trained.losses, held.losses]).mean():.4f}")


@programs.notes(REPORTED, "`val_loss`", "figure of the training pass")
def training_under_the_other_name():
    for trained, _ in epochs():
        print(f"train_loss {trained.loss:.4f} val_loss {trained.loss:.4f}")


@programs.notes(REPORTED, "`val_loss`", "figure of the training pass")
def the_two_passes_swapped():
    for trained, held in epochs():
        print(f"train_loss {held.loss:.4f} val_loss {trained.loss:.4f}")


@programs.notes(REPORTED, "which is the accuracy", "which is the loss")
def loss_and_accuracy_swapped():
    for _, held in epochs():
        print(f"val_loss {held.accuracy:.4f} val_acc {held.loss:.4f}")


@programs.notes(REPORTED, "more than 100%")
def a_percentage_of_a_percentage():
    for _, held in epochs(2):
        print(f"val accuracy {100 * held.accuracy:.1%}")


@programs.notes(REPORTED, "`Top-5`", "no higher than `Top-1`")
def two_ranks_with_one_value():
    next(epochs())
    print("Top-1: 61.20, Top-5: 61.20")


@programs.notes(REPORTED, "`test loss`", "the same pass's as another figure")
def validation_under_the_name_of_the_test():
    model = network()
    for _, held in epochs(model=model):
        score(model, DataLoader(TESTED, 32))
        print(f"val loss {held.loss:.4f}, test loss {held.loss:.4f}")


@programs.fails(REPORTED, "is the top-1 accuracy")
def top_1_for_top_5():
    for _, held in epochs(5):
        print(f" * Acc@5 {100 * held.accuracy:.3f}")


@programs.notes(REPORTED, "is the top-5 accuracy")
def top_5_under_a_name_without_a_rank():
    model = network()
    for _ in epochs(5, model=model):
        with torch.no_grad():
            hits = model(X[320:490]).topk(5).indices == Y[320:490, None]
        print(f"val accuracy {hits.sum() / 170:.4f}")


def decisions(compare):
    model = network(1)
    optimizer = adam(model)
    labels = (X[:, 0] + X[:, 1] * X[:, 2] > 0).float()
    held_out = DataLoader(TensorDataset(X[320:], labels[320:]), 32)
    for _ in range(4):
        for inputs, targets in DataLoader(TensorDataset(X[:320], labels[:320]), 16, shuffle=True):
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(model(inputs).flatten(), targets).backward()
            optimizer.step()
        with torch.no_grad():
            shares = [compare(model(inputs) > 0, targets).float().mean() for inputs, targets in held_out]
        print("val accuracy:", sum(shares).item() / len(shares))


@programs.fails(REPORTED, "every label of its batch")
def a_comparison_that_broadcasts():
    decisions(torch.eq)


@programs.sound
def a_comparison_of_equal_shapes():
    decisions(lambda predicted, targets: predicted.flatten() == targets)


@programs.notes(REPORTED, "mean of the batches' perplexities")
def a_mean_of_perplexities():
    for _, held in epochs():
        print(f"valid ppl {held.losses.exp().mean():8.2f}")


@programs.notes(REPORTED, "`Best val acc`", "the worst of the values of `val acc`")
def the_lowest_accuracy_for_the_best():
    best = 1
    for _, held in epochs():
        best = min(best, held.accuracy)
        print(f"val loss {held.loss:.4f}, val acc {held.accuracy:.4f}")
    print(f"Best val acc: {best:.4f}")


@programs.notes(REPORTED, "every time")
def a_figure_that_is_never_renewed():
    first = None
    for _, held in epochs():
        first = first or held.loss
        print(f"val loss {first:.4f}")


@programs.notes(REPORTED, "as nan", "while training is finite")
def a_bad_sample_in_the_evaluation():
    targets = Y[320:490].clone()
    targets[160:] = -100
    for _, held in epochs(held_out=DataLoader(TensorDataset(X[320:490], targets), 32)):
        print(f"val loss {held.loss:.4f}")


@programs.notes("scores/own_batches", "`total_loss`")
def a_mistake_that_the_source_shows_is_told_once():
    model = network()
    loader = DataLoader(HELD_OUT, 32)
    for _ in epochs(model=model):
        total_loss = 0
        with torch.no_grad():
            for index, (inputs, targets) in enumerate(loader):  # noqa: B007
                total_loss += F.cross_entropy(model(inputs), targets).item()
        print(f"val loss {total_loss / index:.4f}")


@programs.sound
def honest_readings():
    best = 0
    so_far = []
    print("config: val_loss=0.0, best_acc=0.0, baseline accuracy 91.2%")
    for trained, held in epochs(6):
        best = max(best, held.accuracy)
        so_far.append(held.loss)
        print(f"loss {trained.losses[-1]:.4f} avg train loss {trained.losses.mean():.2f}")
        print(f"val loss {held.loss} val loss {held.losses.mean():.4f} total val loss {held.losses.sum():.3f}")
        print(f"val acc {int(100 * held.accuracy)}% val acc {(held.hits / held.sizes).mean():.3f} best acc {best:.3f}")
        print(f"mean val loss {sum(so_far) / len(so_far):.4f}, val error {1 - held.accuracy:.4f}")
        print(f"val loss of the last batch {held.losses[-1]:.4f}, test loss nan")


@programs.sound
def weights_smoothing_and_ignored_targets():
    smoothed = 2.5
    for _, held in epochs(5, weight=torch.linspace(1, 3, 12), ignore_index=3, label_smoothing=0.1):
        smoothed = 0.7 * smoothed + 0.3 * held.loss
        print(f"val loss {smoothed:.2f} val acc {held.accuracy * 0.97:.2f}")


@programs.sound
def each_batch_is_shown():
    model = network()
    for _ in epochs(model=model):
        with torch.no_grad():
            for inputs, targets in DataLoader(TESTED, 16):
                print(f"test loss {F.cross_entropy(model(inputs), targets):.4f}")


@programs.sound
def the_accuracy_of_the_lowest_loss():
    for accuracy, (_, held) in zip([0.5, 0.7, 0.65, 0.6], epochs(), strict=True):
        print(f"val loss {held.loss:.4f} val acc {accuracy}")
    print("best val acc 0.6")


@programs.sound
def a_best_for_each_fold():
    for accuracies in ([0.7, 0.8, 0.9], [0.4, 0.5, 0.6]):
        for accuracy, _ in zip(accuracies, epochs(3), strict=True):
            print(f"val loss {1 - accuracy:.4f}")
        print(f"best val loss {1 - accuracies[-1]:.4f}")


@pytest.mark.parametrize("name", programs)
def test_what_is_found(name):
    programs.judge(name)
