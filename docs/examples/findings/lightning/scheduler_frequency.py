"""A step scheduler's frequency counts the batches of the current epoch, and not optimizer updates."""

import logging

import pytorch_lightning as pl
import torch
from pytorch_lightning.demos.boring_classes import BoringModel

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False, "limit_val_batches": 0}


def scheduler_steps(frequency, **flags):
    model = BoringModel()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    settings = {"scheduler": scheduler, "interval": "step", "frequency": frequency}
    model.configure_optimizers = lambda: {"optimizer": optimizer, "lr_scheduler": settings}
    pl.Trainer(**flags, **QUIET).fit(model)
    return scheduler.last_epoch


control = scheduler_steps(5, max_epochs=1, limit_train_batches=20)
short_epochs = scheduler_steps(5, max_epochs=5, limit_train_batches=4)
accumulated = scheduler_steps(2, max_epochs=1, limit_train_batches=12, accumulate_grad_batches=2)
print(f"control, 20 updates in one epoch, frequency 5: expected 4 scheduler steps, seen {control}")
print(f"20 updates in epochs of 4, frequency 5: expected 4 scheduler steps, seen {short_epochs}")
print(f"6 updates of 2 batches each, frequency 2: expected 3 scheduler steps, seen {accumulated}")
assert (control, short_epochs, accumulated) == (4, 0, 6)
