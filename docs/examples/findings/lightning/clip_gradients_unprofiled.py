"""The module's `clip_gradients` has no profiler row, although the hook that calls it has one."""

import logging

import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel
from pytorch_lightning.profilers import SimpleProfiler

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


class Model(BoringModel):
    clips = 0

    def clip_gradients(self, *args, **kwargs):
        self.clips += 1
        super().clip_gradients(*args, **kwargs)


def records(hook):
    return sum(len(times) for row, times in profiler.recorded_durations.items() if row.endswith(f".{hook}"))


model, profiler = Model(), SimpleProfiler()
pl.Trainer(max_steps=3, gradient_clip_val=0.5, limit_val_batches=0, profiler=profiler, **QUIET).fit(model)
control, seen = records("configure_gradient_clipping"), records("clip_gradients")
print(f"control, configure_gradient_clipping: expected 3 records, seen {control}")
print(f"clip_gradients: expected {model.clips} records, seen {seen}")
assert (model.clips, control, seen) == (3, 3, 0)
