"""Under manual optimization with a gradient scaler, `clip_gradients` clips the scaled gradients."""

import logging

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
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(-self.weight)
        self.clip_gradients(self.optimizers(), gradient_clip_val=0.5, gradient_clip_algorithm="value")
        self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


model = Model()
scaler = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64.0))
pl.Trainer(max_epochs=1, plugins=[scaler], **QUIET).fit(model, DataLoader(range(1)))
print(f"expected an update of 0.5, seen {model.weight.item()}")
assert model.weight.item() == 0.5 / 64
