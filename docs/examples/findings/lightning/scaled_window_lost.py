"""With a gradient scaler, a step that returns `None` at the end of a window loses the whole window."""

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

    def training_step(self, batch, batch_idx):
        return None if batch_idx == 1 else -self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


def trained(**flags):
    model = Model()
    pl.Trainer(max_epochs=1, accumulate_grad_batches=2, **flags, **QUIET).fit(model, DataLoader(range(2)))
    return model.weight.item()


scaler = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64.0))
control, seen = trained(), trained(plugins=[scaler])
print(f"expected the weight {control} as without a scaler, seen {seen}")
assert (control, seen) == (0.5, 0.0)
