"""A trainer with a switch for each sound habit and each fault. Its adapter is in `test_conventions.py`."""

import torch
from torch.utils.data import DistributedSampler


class Trainer:
    def __init__(self, habits, model, optimizer, hooks, report, window):
        self.habits, self.model, self.optimizer, self.hooks = habits, model, optimizer, hooks
        self.report, self.window = report, window
        self.epoch = self.batches = self.updates = 0
        self.stopping, self.losses, self.velocity = False, [], torch.zeros(2)

    def counters(self):
        return self.epoch, self.batches if "counts_batches" in self.habits else self.updates

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        optimizer = self.optimizer.state_dict() if self.optimizer else self.velocity
        torch.save(
            (self.model.state_dict(), optimizer, self.epochs_done, self.batches, self.updates), folder / "all.pt"
        )

    def load(self, folder):
        weights, optimizer, self.epoch, self.batches, self.updates = torch.load(folder / "all.pt")
        self.model.load_state_dict(weights)
        if not self.optimizer:
            self.velocity = optimizer
        elif "loses_momentum" not in self.habits:
            self.optimizer.load_state_dict(optimizer)

    def fit(self, loader, val, epochs, every, resume_from):
        if resume_from:
            self.load(resume_from)
        if "refuses" in self.habits:
            len(loader)
            if self.epoch >= epochs:
                raise ValueError("No epoch is left to train.")
        while self.epoch < epochs and not self.stopping:
            self.train_epoch(loader, is_last=self.epoch + 1 == epochs)
            is_due = (self.epoch + 1) % every == 0 or ("final_validation" in self.habits and self.epoch + 1 == epochs)
            if val is not None and is_due:
                self.validate(val)
            self.epochs_done = self.epoch + 1
            self.hooks["epoch_end"]()
            self.epoch += 1

    def train_epoch(self, loader, is_last):
        self.model.train()
        kind = DistributedSampler if "distributed_only" in self.habits else object
        if (
            isinstance(loader.sampler, kind)
            and hasattr(loader.sampler, "set_epoch")
            and "no_sampler" not in self.habits
        ):
            loader.sampler.set_epoch(0 if "same_order" in self.habits else self.epoch + ("from_one" in self.habits))
        for batch in loader:
            try:
                loss = self.hooks["train"](batch)["loss"]
            except Exception as error:
                if "adds_context" in self.habits:
                    raise type(error)(f"In epoch {self.epoch}: {error}") from None
                raise
            (loss / self.window).backward()
            self.batches += 1
            self.report("train_loss", loss.item() / (self.window if "scaled_loss" in self.habits else 1), self.batches)
            if self.batches % self.window == 0:
                self.update()
            if self.stopping and "late_stop" not in self.habits:
                return
        if is_last and self.batches % self.window and "flushes" in self.habits:
            self.update()

    def update(self):
        if self.optimizer:
            self.optimizer.step()
        else:
            self.velocity = 0.5 * self.velocity + self.model.weight.grad
            self.model.weight.data -= 0.05 * self.velocity
        self.model.zero_grad()
        self.updates += 1

    @torch.no_grad()
    def validate(self, loader):
        self.model.eval()
        self.losses = self.losses if "never_resets" in self.habits else []
        for batch in loader:
            samples = 1 if "unweighted" in self.habits else len(batch[0])
            self.losses += [self.hooks["val"](batch)["loss"].item()] * samples
        self.report("val_loss", sum(self.losses) / len(self.losses))
