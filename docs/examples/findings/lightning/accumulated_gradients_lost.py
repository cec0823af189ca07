"""With a step that takes `dataloader_iter`, accumulation keeps only the last batch of each window."""

import logging

import pytorch_lightning as pl
import torch
from pytorch_lightning.demos.boring_classes import BoringModel

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


class Model(BoringModel):
    def training_step(self, batch):
        return self.layer.bias[0] * batch

    def on_before_optimizer_step(self, optimizer):
        self.gradient = self.layer.bias.grad[0].item()


class FromIterator(Model):
    def training_step(self, dataloader_iter):
        batch, _, _ = next(dataloader_iter)
        return self.layer.bias[0] * batch


def gradient(model):
    batches = torch.utils.data.DataLoader(torch.tensor([2.0, 20.0]), batch_size=None)
    pl.Trainer(max_epochs=1, limit_val_batches=0, accumulate_grad_batches=2, **QUIET).fit(model, batches)
    return model.gradient


control, seen = gradient(Model()), gradient(FromIterator())
print(f"control, an ordinary step: expected the gradient (2 + 20) / 2 = 11.0, seen {control}")
print(f"with dataloader_iter: expected the gradient 11.0, seen {seen}")
assert (control, seen) == (11.0, 10.0)
