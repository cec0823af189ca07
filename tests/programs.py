"""Small programs that run on either library: `reference_trainer` or `pytorch_lightning`."""

import functools
import inspect

import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import reference_trainer
from spec import REGISTRY, Owner

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def trainer(library=reference_trainer, **flags):
    if "max_steps" not in flags:
        flags.setdefault("max_epochs", 1)
    return library.Trainer(**{**QUIET, **flags})


class Stream(IterableDataset):
    """Has no length, and counts what is pulled from it."""

    def __init__(self, items):
        self.items = items
        self.pulled = 0

    def __iter__(self):
        for item in self.items:
            self.pulled += 1
            yield item


def loader(batches=4, *, sized=True, shuffle=False, seed=0, short_last=False):
    generator = torch.Generator().manual_seed(seed)
    samples = batches * 2 - short_last
    dataset = TensorDataset(torch.randn(samples, 3, generator=generator), torch.randn(samples, 1, generator=generator))
    return DataLoader(dataset if sized else Stream(dataset), batch_size=2, shuffle=shuffle)


def regression(library=reference_trainer):
    class Regression(library.LightningModule):
        def __init__(self, dropout=0.0):
            super().__init__()
            torch.manual_seed(0)
            self.net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(dropout), torch.nn.Linear(4, 1))

        def forward(self, x):
            return self.net(x)

        def loss(self, batch):
            return torch.nn.functional.mse_loss(self(batch[0]), batch[1])

        def training_step(self, batch, batch_idx):
            return self.loss(batch)

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.log("val_loss", self.loss(batch))

        def test_step(self, batch, batch_idx, dataloader_idx=0):
            self.log("test_loss", self.loss(batch))

        def predict_step(self, batch, batch_idx, dataloader_idx=0):
            return self(batch[0])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    return Regression


Regression = regression()


def with_hooks(base, **methods):
    return type(base.__name__, (base,), methods)


def traced(base, owner, record, skip=()):
    """A subclass of `base` that calls `record(owner, name, host, args)` on entering each hook that can be run."""

    def wrap(name):
        inherited = getattr(base, name)

        def method(self, *args, **kwargs):
            record(owner, name, self, (*args, *kwargs.values()))
            return inherited(self, *args, **kwargs)

        functools.update_wrapper(method, inherited)
        del method.__wrapped__  # Lightning would look through it, and conclude that nothing is overridden.
        method.__signature__ = inspect.signature(inherited)
        return method

    def is_runnable(hook):
        written_here = getattr(base, hook.name).__module__.startswith("tests.")
        return not hook.replaced_by and hook.name not in skip and (hook.default != "required" or written_here)

    return with_hooks(
        base, **{hook.name: wrap(hook.name) for _, hook in REGISTRY.sites(Owner(owner)) if is_runnable(hook)}
    )


def weights(module):
    return [tensor.tolist() for tensor in module.state_dict().values()]
