"""The program whose checkpoints each release keeps. Changing what it computes would orphan them."""

import random

import numpy as np
import torch
import torchmetrics
from torch.utils.data import DataLoader, IterableDataset, Sampler, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import reference_trainer as L

NESTED = {"optimizer": {"lr": 0.05, "betas": [0.9, 0.99]}, "layers": [{"width": 4}]}
SAMPLES = TensorDataset(torch.linspace(-1, 1, 36).reshape(12, 3), torch.linspace(0, 1, 12).reshape(12, 1))


class Stream(IterableDataset):
    def __iter__(self):
        return (SAMPLES[index] for index in torch.randperm(len(SAMPLES)).tolist())


class Reshuffled(Sampler):
    """Has each kind of attribute that a checkpoint keeps of a sampler: a list, a generator and a counter."""

    def __init__(self):
        self.order = list(range(len(SAMPLES)))
        self.generator = random.Random(5)
        self.passes = 0

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        self.passes += 1
        self.generator.shuffle(self.order)
        yield from self.order[self.passes :] + self.order[: self.passes]


LOADERS = {
    "own sampler": lambda: DataLoader(SAMPLES, 2, sampler=Reshuffled()),
    "shuffled": lambda: DataLoader(SAMPLES, 2, shuffle=True),
    "unsized": lambda: DataLoader(Stream(), 2),
    "stateful": lambda: StatefulDataLoader(SAMPLES, 2, shuffle=True),
}
# Each checkpoint's loader, and the hook and the count of training batches at which it is saved.
POINTS = {
    "epoch_start": ("shuffled", "on_train_epoch_start", 6),
    "inside_window": ("shuffled", "on_train_batch_end", 7),
    "before_validation": ("shuffled", "on_train_batch_end", 9),
    "inside_validation": ("shuffled", "on_validation_batch_end", 9),
    "after_validation": ("shuffled", "on_validation_end", 9),
    "last_batch": ("shuffled", "on_train_batch_end", 12),
    "epoch_end": ("shuffled", "on_train_epoch_end", 12),
    "unsized": ("unsized", "on_train_batch_end", 8),
    "stateful": ("stateful", "on_train_batch_end", 8),
    "stateful_epoch_end": ("stateful", "on_train_epoch_end", 6),
    "own_sampler": ("own sampler", "on_train_batch_end", 8),
    "own_sampler_epoch_end": ("own sampler", "on_train_epoch_end", 12),
}


class Model(L.Module):
    def __init__(self, settings=None):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
        self.mean = torchmetrics.MeanMetric()
        self.events = []

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def on_train_epoch_start(self):
        if self.current_epoch == 1 and self.trainer.world_size == 1:  # DDP would miss its gradient.
            self.net[0].bias.requires_grad = False

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.events.append([0, self.current_epoch, batch_idx, loss.item(), random.random(), np.random.rand()])
        self.mean(loss.detach())
        self.log_dict({"loss": loss, "mean": self.mean}, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def on_validation_epoch_end(self):
        self.events.append([1, self.global_step, self.trainer.callback_metrics["val_loss"].item()])

    def on_train_epoch_end(self):
        self.events.append([2, *(self.trainer.callback_metrics[name].item() for name in ("loss", "mean"))])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        return [optimizer], [{"scheduler": decay, "interval": "step"}, {"scheduler": plateau, "monitor": "val_loss"}]


class SaveAt(L.callbacks.Checkpoint):
    """Saves once, and notes how many of the module's events came before."""

    def __init__(self, path, hook, batches):
        self.events_before = None

        def save(trainer, module, *_):
            if self.events_before is None and sum(event[0] == 0 for event in module.events) == batches:
                self.events_before = len(module.events)
                trainer.save_checkpoint(path)

        setattr(self, hook, save)


def fit(loader="shuffled", ckpt_path=None, settings=None, **flags):
    L.seed_everything(0 if ckpt_path is None else 1, verbose=False)
    model = Model(settings)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    quiet["enable_checkpointing"] = "callbacks" in flags and None
    rhythm = {"max_epochs": 3, "accumulate_grad_batches": 2, "val_check_interval": 3, "num_sanity_val_steps": 0}
    trainer = L.Trainer(**quiet | rhythm | flags)
    trainer.fit(model, LOADERS[loader](), DataLoader(SAMPLES, 6), ckpt_path=ckpt_path)
    return trainer, model


def weights(model):
    return torch.cat([each.flatten() for each in model.parameters()]).tolist()


def fit_ranked(**flags):
    """Keeps every epoch's checkpoint in a bucket in memory, whose paths are the same on every machine."""
    options = {"monitor": "loss", "save_top_k": -1, "save_last": True, "save_on_train_epoch_end": True}
    saver = L.callbacks.ModelCheckpoint("memory://released", **options)
    fit(callbacks=saver, **flags)
    return saver


def ranking(saver):
    return {path: score.item() for path, score in saver.best_k_models.items()}
