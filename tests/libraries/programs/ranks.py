"""Trains on two ranks, each with a spawned worker, with random draws before and during `fit`."""

import lightning as L
import line
import torch
from torch.utils.data import DataLoader


def collate(points):
    """Runs in the worker."""
    return torch.stack(points), hasattr(L.Trainer, "call_hook")


class Noisy(line.Line):
    def training_step(self, batch):
        points, worker_is_bridged = batch
        assert worker_is_bridged == hasattr(self.trainer, "call_hook")
        return super().training_step(points + torch.randn(()) / 10)


if __name__ == "__main__":
    L.seed_everything(0)
    model = Noisy()
    workers = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, logger=False)
    trainer.fit(model, DataLoader(line.POINTS, 4, shuffle=True, collate_fn=collate, **workers))
    bridged = model.all_gather(int(hasattr(trainer, "call_hook")))
    if trainer.is_global_zero:
        torch.save({"bridged": bridged, "weights": dict(model.state_dict())}, "trained.pt")
