"""A checkpoint every N steps is ranked by the validation before the one that is due at that step."""

import logging
import tempfile

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        return -self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

    def validation_step(self, batch, batch_idx):
        self.log("distance", (self.weight - 4).abs())


with tempfile.TemporaryDirectory() as folder:
    saver = pl.callbacks.ModelCheckpoint(folder, monitor="distance", every_n_train_steps=2)
    trainer = pl.Trainer(max_epochs=1, val_check_interval=2, callbacks=[saver], **QUIET)
    trainer.fit(Model(), DataLoader(range(10)), DataLoader(range(1)))
    step = torch.load(saver.best_model_path, weights_only=False)["global_step"]
print(f"expected the best checkpoint at step 4, seen {step}")
assert step == 6
