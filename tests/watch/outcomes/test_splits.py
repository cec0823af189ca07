"""Splits that come in class order, or as tokens, graphs or tables of file names."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

from tests.watch.outcomes.helpers import Programs, X, Y, adam, classifier, step

programs = Programs()
ORDER, HELD = "samples/order", "samples/held_out"


def fit(model, loss, loader, validated):
    optimizer = adam(model)
    for _ in range(2):
        model.train()
        for batch in loader:
            step(optimizer, loss(batch))
        model.eval()
        with torch.no_grad():
            for batch in validated:
                loss(batch)


def dark_then_bright(size):
    labels = torch.arange(2).repeat_interleave(size // 2)
    return torch.randn(size, 12) * (0.2 + 1.8 * labels[:, None]), labels


def in_class_order(size, *, in_the_loader=1, in_the_loop=1):
    torch.manual_seed(0)
    model = nn.Linear(12, 2)
    inputs, labels = dark_then_bright(size)
    val_loader = DataLoader(TensorDataset(inputs * in_the_loader, labels), 32)

    def loss(batch):
        return F.cross_entropy(model(batch[0] * (1 if model.training else in_the_loop)), batch[1])

    fit(model, loss, DataLoader(TensorDataset(*dark_then_bright(256)), 32, shuffle=True), val_loader)


@programs.sound
def the_first_batches_have_one_class():
    in_class_order(128)


@programs.sound
def hundreds_of_samples_have_one_class():
    in_class_order(1024)


@programs.sound
def all_that_is_read_has_one_class():
    in_class_order(8192)


@programs.notes(HELD, "in evaluation, and had a mean of")
def a_set_in_class_order_is_not_normalized():
    in_class_order(1024, in_the_loader=4)


@programs.notes(HELD, "Linear is given a mean of")
def the_loop_leaves_a_set_in_class_order_in_raw_units():
    in_class_order(128, in_the_loop=1000)


def texts(size, *, length=16, vocabulary=60):
    ids = torch.randint(1, vocabulary, (size, 16)) * (torch.arange(16) < length)
    return [{"mask": (row > 0).long(), "ids": row, "label": row[0] % 2} for row in ids]


def mixed(samples):
    return [samples[index] for index in torch.randperm(len(samples))]


def doubled(samples):
    return mixed(samples + [sample for sample in samples if sample["label"]])


def on_texts(make):
    torch.manual_seed(0)
    trained, validated = make()
    model = nn.Sequential(nn.EmbeddingBag(60, 8), nn.Linear(8, 2))
    loader = DataLoader(trained, 32, shuffle=True)
    val_loader = DataLoader(validated, 16)
    fit(model, lambda batch: F.cross_entropy(model(batch["ids"]), batch["label"]), loader, val_loader)


def cut(samples):
    return samples[:-64], samples[-64:]


@programs.notes(HELD, "had been trained on")
def texts_are_doubled_before_the_split():
    on_texts(lambda: cut(doubled(texts(200))))


@programs.sound
def texts_are_doubled_after_the_split():
    on_texts(lambda: (doubled(texts(200)), texts(64)))


@programs.sound
def short_texts_recur_among_long_ones():
    on_texts(lambda: cut(mixed(texts(150) + texts(150, length=1))))


@programs.sound
def a_task_has_few_possible_texts():
    on_texts(lambda: cut(mixed(texts(20) * 15)))


class Graphs:
    """Joins graphs as PyTorch Geometric's `Batch` does."""

    def __init__(self, graphs):
        nodes, edges, labels = zip(*graphs, strict=True)
        starts = torch.tensor([0, *map(len, nodes)]).cumsum(0)
        edge_starts = torch.tensor([0, *(pairs.shape[1] for pairs in edges)]).cumsum(0)
        fields = {
            "x": torch.cat(nodes),
            "edge_index": torch.cat([pairs + start for pairs, start in zip(edges, starts, strict=False)], dim=1),
            "y": torch.stack(labels),
            "batch": torch.repeat_interleave(starts.diff()),
            "ptr": starts,
        }
        bounds = {"x": starts, "edge_index": edge_starts, "y": torch.arange(len(graphs) + 1)}
        self._store = SimpleNamespace(_mapping=fields, _slice_dict=bounds, _inc_dict={"edge_index": starts[:-1]})

    def __getattr__(self, name):
        return self._store._mapping[name]


def graphs(features=torch.randn):
    torch.manual_seed(0)
    labels = torch.arange(160) // 80
    return [(features(5 + at % 4, 3) + labels[at], torch.randint(5, (2, 4 + at % 3)), labels[at]) for at in range(160)]


def on_graphs(trained, validated, *, shuffle=True):
    model = nn.Linear(3, 2)

    def loss(batch):
        return F.cross_entropy(torch.zeros(len(batch.y), 2).index_add(0, batch.batch, model(batch.x)), batch.y)

    val_loader = DataLoader(validated, 16, collate_fn=Graphs)
    fit(model, loss, DataLoader(trained, 16, shuffle=shuffle, collate_fn=Graphs), val_loader)


@programs.notes(HELD, "24 of 56 samples")
def splits_of_graphs_overlap():
    samples = mixed(graphs())
    on_graphs(samples[:128], samples[104:])


@programs.notes(ORDER, "sorted by their label")
def graphs_are_sorted():
    samples = graphs()
    on_graphs(samples[:128], samples[128:], shuffle=False)


@programs.sound
def graphs_are_mixed_once():
    samples = mixed(graphs())
    on_graphs(samples[:128], samples[128:], shuffle=False)


@programs.sound
def graphs_differ_only_in_their_edges():
    samples = mixed(graphs(torch.ones))
    on_graphs(samples[:128], samples[128:])


class Listed(Dataset):
    def __init__(self, frame, noise=0.0, folder="train"):
        self.frame = frame.reset_index(drop=True)
        self.noise = noise
        self.folder = folder

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        row = int(self.frame.file[index].removesuffix(".png")) + 192 * (self.folder == "test")
        return X[row] + self.noise * torch.randn(12), Y[row]


def files():
    names = [f"{row}.png" for row in range(192)]
    columns = {"file": names, "fold": [row % 3 for row in range(192)], "label": Y[:192].tolist(), "age": float("nan")}
    return pytest.importorskip("pandas").DataFrame(columns)


def on_files(trained, validated):
    model = classifier()
    loader = DataLoader(Listed(trained, noise=0.1), 16, shuffle=True)
    val_loader = DataLoader(validated, 16)
    fit(model, lambda batch: F.cross_entropy(model(batch[0]), batch[1]), loader, val_loader)


@programs.notes(HELD, "64 of the 64 samples")
def the_fold_is_not_taken_out_of_the_frame():
    frame = files()
    on_files(frame[frame.fold != "0"], Listed(frame[frame.fold == 0]))


@programs.sound
def the_fold_is_taken_out_of_the_frame():
    frame = files()
    on_files(frame[frame.fold != 0], Listed(frame[frame.fold == 0]))


@programs.sound
def frames_list_the_same_names_in_two_folders():
    on_files(files(), Listed(files()[:64], folder="test"))


@pytest.mark.parametrize("name", programs)
def test_what_is_found(name):
    programs.judge(name)
