"""A stateful loader without a length loses the batch that was fetched ahead of a checkpoint."""

import logging
import tempfile

import pytorch_lightning as pl
import torch
from pytorch_lightning.demos.boring_classes import BoringModel

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


class Unsized:
    position = 0

    def __iter__(self):
        while self.position < 4:
            self.position += 1
            yield torch.full((1, 32), self.position - 1.0)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Sized(Unsized):
    def __len__(self):
        return 4


class Model(BoringModel):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.batches.append(int(batch[0, 0]))
        if self.global_step == 2:
            self.trainer.save_checkpoint(self.path)


def resumed_batches(loader_class):
    with tempfile.TemporaryDirectory() as folder:
        for ckpt_path in (None, f"{folder}/step_2.ckpt"):
            model = Model()
            model.path, model.batches = f"{folder}/step_2.ckpt", []
            pl.Trainer(max_epochs=1, limit_val_batches=0, **QUIET).fit(model, loader_class(), ckpt_path=ckpt_path)
    return model.batches


control, seen = resumed_batches(Sized), resumed_batches(Unsized)
print(f"control, with a length: expected batches [2, 3], seen {control}")
print(f"without a length: expected batches [2, 3], seen {seen}")
assert (control, seen) == ([2, 3], [3])
