"""Calls a hook of its own, which the trainer dispatches, profiles and lets log."""

from pathlib import Path

import torch

import reference_trainer as L
import spec


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        loss = (self.weight - batch) ** 2
        if loss > 10:
            self.trainer.call_hook("on_hard_batch", loss=loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class CountHardBatches(L.Callback):
    def on_hard_batch(self, trainer, pl_module, loss):
        pl_module.log("hard_batches", 1.0, reduce_fx="sum", batch_size=1)


trainer = L.Trainer(
    registry=spec.load_registry(Path(__file__).with_name("hooks.toml")),
    callbacks=[CountHardBatches()],
    profiler="simple",
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(Model(), list(torch.tensor([1.0, 9.0, 2.0, 8.0])))
print(f"hard batches: {trainer.callback_metrics['hard_batches']:.0f}")
