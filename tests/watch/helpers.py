"""Small programs to watch, and ways to read what was found."""

import sys
from contextlib import contextmanager

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info

import conformance


def samples(count=16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return TensorDataset(torch.randn(count, 3, generator=generator), torch.randn(count, 1, generator=generator))


def batches(count=16, **options):
    return DataLoader(samples(count), batch_size=2, **options)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.2), nn.Linear(4, 1))


def loss_of(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def step(model, optimizer, batch):
    optimizer.zero_grad()
    loss_of(model, batch).backward()
    optimizer.step()


def step_by_hand(model, _, batch):
    model.zero_grad()
    loss_of(model, batch).backward()
    for parameter in model.parameters():
        parameter.data -= 0.01 * parameter.grad


@contextmanager
def counting_reads():
    """Lists the calls that would wait for a device. A mode of torch's would not do: the watcher hides from those."""

    def note(frame, event, function):
        tensor = getattr(function, "__self__", None)
        is_read = event == "c_call" and function.__name__ in ("item", "tolist", "numpy", "cpu", "equal", "any")
        if is_read and "watching" in frame.f_code.co_filename and (tensor is None or isinstance(tensor, torch.Tensor)):
            reads.append(function.__name__)

    reads = []
    sys.setprofile(note)
    try:
        yield reads
    finally:
        sys.setprofile(None)


class Stream(IterableDataset):
    def __init__(self, items, *, shards):
        self.items, self.shards = list(items), shards

    def __iter__(self):
        worker = get_worker_info()
        return iter(self.items[worker.id :: worker.num_workers] if self.shards and worker else self.items)


class Overstated(Stream):
    def __len__(self):
        return len(self.items) + 4


def watched(program, *args, **kwargs):
    with conformance.watch(quiet=True) as watch:
        program(*args, **kwargs)
    assert not with_status(watch.report, "error"), with_status(watch.report, "error")
    return watch


def with_status(report, status):
    return {each.id: each.message for each in report.results if each.status == status}


def assert_finds(watch, *ids):
    """Just these checks fail, each at a line of the test that ran."""
    failed = with_status(watch.report, "fail")
    assert sorted(failed) == sorted(ids), watch.summary()
    for message in failed.values():
        assert "/tests/" in message.partition(", epoch ")[0], message
        assert "Harm: " in message
        assert "Fix: " in message


def calls(watch):
    return {row.name: row.calls for row in watch.profile.rows()}
