"""A validation that was due when the checkpoint was saved does not run on resuming."""

import logging
import tempfile

import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


class Model(BoringModel):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.global_step in (1, 2):
            self.trainer.save_checkpoint(f"{folder}/step_{self.global_step}.ckpt")

    def on_validation_start(self):
        self.validated_at.append(self.global_step)


def validated_at(ckpt_path=None):
    model = Model()
    model.validated_at = []
    flags = {"limit_train_batches": 4, "limit_val_batches": 1, "val_check_interval": 2, "num_sanity_val_steps": 0}
    pl.Trainer(max_epochs=2, **flags, **QUIET).fit(model, ckpt_path=ckpt_path)
    return model.validated_at


with tempfile.TemporaryDirectory() as folder:
    expected = validated_at()
    seen, control = validated_at(f"{folder}/step_2.ckpt"), validated_at(f"{folder}/step_1.ckpt")
print(f"control, saved at step 1: expected validation at the steps {expected}, seen {control}")
print(f"saved at step 2: expected validation at the steps {expected}, seen {seen}")
assert (control, seen) == ([2, 4, 6, 8], [4, 6, 8])
