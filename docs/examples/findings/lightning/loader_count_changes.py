"""`self.log(add_dataloader_idx=False)` raises once a trainer validates on more loaders than before."""

import logging

import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


class Model(BoringModel):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log(f"loader_{dataloader_idx}", 1.0, add_dataloader_idx=False)


def outcome(*loader_counts):
    model, trainer = Model(), pl.Trainer(limit_val_batches=2, **QUIET)
    try:
        for count in loader_counts:
            trainer.validate(model, [model.val_dataloader() for _ in range(count)], verbose=False)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return " and ".join(sorted(trainer.callback_metrics))


control, seen = outcome(2, 2), outcome(1, 2)
print(f"control, 2 loaders twice: expected loader_0 and loader_1, seen {control}")
print(f"1 loader, then 2: expected loader_0 and loader_1, seen {seen}")
assert control == "loader_0 and loader_1"
assert "twice in `validation_step` with different arguments" in seen
