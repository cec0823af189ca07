"""A plateau scheduler that is resumed from the end of an epoch misses that epoch's value."""

import logging
import tempfile

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        self.log("rising", self.weight, on_step=False, on_epoch=True)
        return -self.weight

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1.0)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "rising"}

    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            self.trainer.save_checkpoint(path)


with tempfile.TemporaryDirectory() as folder:
    path, whole, resumed = f"{folder}/saved.ckpt", Model(), Model()
    pl.Trainer(max_epochs=4, **QUIET).fit(whole, DataLoader(range(2)))
    pl.Trainer(max_epochs=4, **QUIET).fit(resumed, DataLoader(range(2)), ckpt_path=path)
print(f"expected the weight {whole.weight.item()}, seen {resumed.weight.item()}")
assert (whole.weight.item(), resumed.weight.item()) == (5.5, 7.0)
