"""Training loaders on the streaming libraries that people use. Each gives four batches of `(x, y)`."""

import datasets
import pyarrow
import torch
from torch.utils.data import IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.trainer.noisy import Flow


def pair(rows):
    numbers = torch.tensor([row["number"] for row in rows]).reshape(-1, 1) / 8
    return [numbers.repeat(1, 3), numbers]


def hub_stream(shards=1):
    table = datasets.Dataset(pyarrow.table({"number": list(range(8))}), fingerprint="numbers")
    return table.to_iterable_dataset(shards)


class Tokenizing(IterableDataset):
    """Wraps a stream and hands its state on, as language-model recipes do."""

    def __init__(self):
        self._rows = hub_stream()

    def __iter__(self):
        yield from self._rows

    def state_dict(self):
        return {"rows": self._rows.state_dict()}

    def load_state_dict(self, state):
        self._rows.load_state_dict(state["rows"])


def stateful(dataset, **options):
    return StatefulDataLoader(dataset, batch_size=2, collate_fn=pair, **options)


STREAMS = {
    "hub": lambda: stateful(hub_stream()),
    "hub, wrapped": lambda: stateful(Tokenizing()),
    "stream without state": lambda: StatefulDataLoader(Flow(), batch_size=2),
}
