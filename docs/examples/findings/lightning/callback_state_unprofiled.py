"""A callback's `state_dict` and `load_state_dict` have no profiler row."""

import logging
import tempfile

import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel
from pytorch_lightning.profilers import SimpleProfiler

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


class Stateful(pl.Callback):
    def state_dict(self):
        ran.append("state_dict")
        return {"value": 1}

    def load_state_dict(self, state_dict):
        ran.append("load_state_dict")


ran, profiler = [], SimpleProfiler()
flags = {"limit_train_batches": 1, "limit_val_batches": 0, "profiler": profiler, **QUIET}
with tempfile.TemporaryDirectory() as folder:
    trainer = pl.Trainer(max_epochs=1, callbacks=[Stateful()], **flags)
    trainer.fit(BoringModel())
    trainer.save_checkpoint(f"{folder}/last.ckpt")
    pl.Trainer(max_epochs=2, callbacks=[Stateful()], **flags).fit(BoringModel(), ckpt_path=f"{folder}/last.ckpt")

with_rows = {row.rpartition(".")[2] for row in profiler.recorded_durations if row.startswith("[Callback]Stateful")}
control = sorted(with_rows & {"on_save_checkpoint", "on_load_checkpoint"})
print(f"control: expected rows for the two checkpoint hooks, seen {control}")
print(f"expected rows for {ran}, which ran, seen {sorted(with_rows.intersection(ran))}")
assert (len(control), ran) == (2, ["state_dict", "load_state_dict"])
assert with_rows.isdisjoint(ran)
