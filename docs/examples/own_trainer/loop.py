"""A hand-written training loop, with one mistake for the suite to find."""

import torch


def to_cpu(batch):
    return {name: tensor.to("cpu") for name, tensor in batch.items()}


class Loop:
    """Calls each listener's `epoch_started`, `batch_finished` and `epoch_finished`."""

    def __init__(self, model, optimizer, loss_of, score_of, *, to_device=to_cpu, listeners=(), clip_norm=None):
        self.model = model
        self.optimizer = optimizer
        self.loss_of = loss_of
        self.score_of = score_of
        self.to_device = to_device
        self.listeners = listeners
        self.clip_norm = clip_norm
        self.stopping = False

    def fit(self, train_loader, val_loader=None, epochs=1):
        for epoch in range(epochs):
            if hasattr(train_loader.sampler, "set_epoch"):
                train_loader.sampler.set_epoch(epoch)
            self.notify("epoch_started")
            self.train_epoch(train_loader)
            if val_loader is not None and not self.stopping:
                self.validate(val_loader)
            self.notify("epoch_finished")
            if self.stopping:
                break

    def train_epoch(self, loader):
        for index, batch in enumerate(loader):
            batch = self.to_device(batch)
            self.optimizer.zero_grad()
            self.loss_of(batch, index).backward()
            if self.clip_norm:
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.clip_norm)
            self.optimizer.step()
            self.notify("batch_finished", batch, index)
            if self.stopping:
                break

    @torch.no_grad()
    def validate(self, loader):
        self.model.eval()
        try:
            batches = (self.to_device(batch) for batch in loader)
            return [self.score(batch, index) for index, batch in enumerate(batches)]
        finally:
            self.model.train()

    def score(self, batch, index):
        return self.score_of(self.to_device(batch), index)

    def notify(self, event, *details):
        for listener in self.listeners:
            getattr(listener, event)(*details)
