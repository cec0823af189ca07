"""Saves into a folder of its own choice once an epoch's end hooks have run, and validates after them."""

import warnings
from contextlib import contextmanager, suppress
from itertools import chain, islice, repeat

import torch


class Trainer:
    def __init__(self, habits, model, optimizer, scheduler, steps, callbacks, report, folder):
        self.habits, self.model, self.optimizer, self.scheduler = habits, model, optimizer, scheduler
        self.steps, self.callbacks, self.report, self.folder = steps, callbacks, report, folder / "latest"
        self.epoch = self.epochs_done = self.step = self.epochs_at_start = 0
        self.stopping = self.saving = False
        self.scores, self.endless, self.unfinished = [], None, None

    def emit(self, event, **details):
        for callback in self.callbacks:
            with self.context(event), suppress(*[AttributeError] * ("hides_attribute_errors" in self.habits)):
                callback.get(event, dict)(**details)

    @contextmanager
    def context(self, place):
        try:
            yield
        except Exception as error:
            if "keeps_first_value" in self.habits:
                error.args = error.args[:1]
            if "adds_context" in self.habits and not isinstance(error, StopIteration):
                raise type(error)(f"In {place}: {error}") from error
            raise

    def save(self):
        self.folder.mkdir(exist_ok=True)
        epochs = self.epochs_done - self.epochs_at_start * ("saves_own_epochs" in self.habits)
        parts = [each and each.state_dict() for each in (self.optimizer, self.scheduler)]
        torch.save({"epochs": epochs, "step": self.step, "parts": parts}, self.folder / "progress.pt")
        try:
            torch.save(self.model.state_dict(), self.folder / "weights.pt")
        except OSError as error:
            if "warns_of_failed_save" in self.habits:
                warnings.warn(f"No checkpoint: {error}", stacklevel=1)
            elif "hides_failed_save" not in self.habits:
                raise

    def load_weights(self):
        with suppress(*[FileNotFoundError] * ("skips_missing_weights" in self.habits)):
            self.model.load_state_dict(torch.load(self.folder / "weights.pt"))

    def resume(self):
        self.load_weights()
        saved = torch.load(self.folder / "progress.pt")
        self.epochs_done, self.step = saved["epochs"], saved["step"]
        for part, state in zip((self.optimizer, self.scheduler), saved["parts"], strict=True):
            if part:
                part.load_state_dict(state)
        self.emit("loaded", checkpoint=saved)

    def fit(self, loader, val, epochs, window, limit, resumes):
        if "starts_anew" in self.habits:
            self.epochs_done = 0
        if resumes:
            self.resume()
        if self.epochs_done >= epochs and "starts_anew" in self.habits and "trains_twice" in self.habits:
            self.epochs_done = 0
        if self.epochs_done >= epochs and "refuses" in self.habits:
            raise RuntimeError("There is nothing to do.")
        if "restarts_counters" in self.habits:
            self.step = 0
        if "initialises_in_fit" in self.habits and not resumes:
            self.model.reset_weights()
        if "keeps_gradients" not in self.habits:
            self.optimizer.zero_grad()
        self.stopping, self.epochs_at_start = False, self.epochs_done
        self.emit("start")
        while self.epochs_done < epochs and not self.stopping:
            self.epoch = self.epochs_done
            self.train_epoch(loader, window, limit)
            self.epoch += "early_epoch" in self.habits
            if val is not None and not self.stopping:
                self.evaluate(val)
        self.emit("end")

    def train_epoch(self, loader, window, limit):
        self.model.train()
        self.emit("epoch_start")
        seen, is_late = [], "updates_after_batch_end" in self.habits
        if limit and "limit_goes_on" in self.habits:
            loader = self.endless = self.endless or chain.from_iterable(repeat(loader))
        for index, batch in enumerate(islice(loader, limit)):
            with self.context("a step"):
                loss = self.steps["train"](batch, index)["loss"]
            (loss / window).backward()
            self.emit("backward")
            seen += [loss.item()] * (1 if "mean_of_batches" in self.habits else len(batch["id"]))
            is_due = (index + 1) % window == 0
            if is_due and not is_late:
                self.update()
            self.emit("batch_end", batch=batch, batch_idx=index)
            if is_due and is_late:
                self.update()
            if self.stopping:
                break
        if self.model.weight.grad is not None:
            self.update()
        if self.scheduler:
            self.scheduler.step()
        self.report("epoch_loss", sum(seen) / max(1, len(seen)))
        self.epochs_done += 1
        self.emit("epoch_end")
        if self.saving:
            self.saving = False
            self.save()

    def update(self):
        self.emit("update")
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1

    def validate(self, loader):
        for event in ("start", "epoch_start") * ("fit_events" in self.habits):
            self.emit(event)
        self.evaluate(loader)
        for event in ("epoch_end", "end") * ("fit_events" in self.habits):
            self.emit(event)

    @torch.no_grad()
    def evaluate(self, loader):
        self.model.eval()
        if "clears_scores_late" not in self.habits:
            self.scores = []
        if not (self.unfinished and "keeps_its_place" in self.habits):
            self.unfinished = enumerate(loader)
        for index, batch in self.unfinished:
            self.scores += [self.steps["val"](batch, index)["loss"].item()] * len(batch["id"])
        self.report("val_loss", sum(self.scores) / max(1, len(self.scores)))
        self.scores, self.unfinished = [], None
        self.emit("validated")

    @torch.no_grad()
    def predict(self, loader):
        self.model.eval()
        return [self.steps["predict"](batch, index) for index, batch in enumerate(loader)]
