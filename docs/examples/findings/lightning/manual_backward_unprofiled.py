"""Under manual optimization, the backward pass has no profiler row."""

import logging

import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel
from pytorch_lightning.profilers import SimpleProfiler

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


class Model(BoringModel):
    backward_calls = 0

    def training_step(self, batch, batch_idx):
        if self.automatic_optimization:
            return self.step(batch)
        return self.manual_backward(self.step(batch))

    def backward(self, loss):
        self.backward_calls += 1
        loss.backward()


def calls_and_records(automatic):
    model, profiler = Model(), SimpleProfiler()
    model.automatic_optimization = automatic
    pl.Trainer(max_epochs=1, limit_train_batches=3, limit_val_batches=0, profiler=profiler, **QUIET).fit(model)
    rows = profiler.recorded_durations
    return model.backward_calls, sum(len(rows[row]) for row in rows if row.endswith(".backward"))


control, seen = calls_and_records(automatic=True), calls_and_records(automatic=False)
print(f"control, automatic: expected {control[0]} records of backward, seen {control[1]}")
print(f"manual: expected {seen[0]} records of backward, seen {seen[1]}")
assert (control, seen) == ((3, 3), (3, 0))
