"""Reading `estimated_stepping_batches` keeps a resumed run from restoring its loader's state."""

import logging
import tempfile

import pytorch_lightning as pl
import torch
from pytorch_lightning.demos.boring_classes import BoringModel

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


class Resumable:
    position = 0

    def __len__(self):
        return 4

    def __iter__(self):
        while self.position < 4:
            self.position += 1
            yield torch.full((1, 32), self.position - 1.0)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Model(BoringModel):
    def configure_optimizers(self):
        if self.estimates:
            self.total_steps = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.batches.append(int(batch[0, 0]))
        if self.global_step == 2:
            self.trainer.save_checkpoint(path)


def batches(estimates, ckpt_path=None):
    model = Model()
    model.estimates, model.batches = estimates, []
    pl.Trainer(max_epochs=1, limit_val_batches=0, **QUIET).fit(model, Resumable(), ckpt_path=ckpt_path)
    return model.batches


with tempfile.TemporaryDirectory() as folder:
    path = f"{folder}/step_2.ckpt"
    expected = batches(estimates=True)[2:]
    control, seen = batches(estimates=False, ckpt_path=path), batches(estimates=True, ckpt_path=path)
print(f"control, without the estimate: expected batches {expected}, seen {control}")
print(f"with the estimate: expected batches {expected}, seen {seen}")
assert (control, seen) == ([2, 3], [0, 1])
