"""A checkpoint leaves out the random state, the gradients of an open window, and the sums of an open epoch."""

import logging
import tempfile

import pytorch_lightning as pl
import torch
from pytorch_lightning.demos.boring_classes import BoringModel

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


class Model(BoringModel):
    def training_step(self, batch, batch_idx):
        self.draw = round(torch.rand(()).item(), 3)
        self.log("mean", float(batch_idx), on_step=False, on_epoch=True)
        return self.layer.bias[0]

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 0:
            self.trainer.save_checkpoint(path)

    def on_before_optimizer_step(self, optimizer):
        self.gradient = self.layer.bias.grad[0].item()


def fit(ckpt_path):
    torch.manual_seed(0)
    model = Model()
    trainer = pl.Trainer(max_epochs=1, limit_train_batches=2, limit_val_batches=0, accumulate_grad_batches=2, **QUIET)
    trainer.fit(model, ckpt_path=ckpt_path)
    return {"draw": model.draw, "gradient": model.gradient, "mean": trainer.callback_metrics["mean"].item()}


with tempfile.TemporaryDirectory() as folder:
    path = f"{folder}/first_batch.ckpt"
    expected, control, seen = fit(None), fit(None), fit(path)
differing = [name for name in expected if seen[name] != expected[name]]
print(f"control, the same run again: expected {expected}, seen {control}")
print(f"resumed after the first of two batches: seen {seen}, which differs in {differing}")
assert (control, differing) == (expected, list(expected))
