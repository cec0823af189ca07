"""The first fetch from a loader without a length happens outside the profiler's fetch row."""

import logging

import pytorch_lightning as pl
import torch
from pytorch_lightning.demos.boring_classes import BoringModel
from pytorch_lightning.profilers import SimpleProfiler

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


class Unsized:
    def __init__(self, profiler):
        self.profiler, self.in_span = profiler, []

    def __iter__(self):
        for batch in torch.ones(3, 1, 32):
            self.in_span.append(any(action.endswith("_next") for action in self.profiler.current_actions))
            yield batch


class Sized(Unsized):
    def __len__(self):
        return 3


def in_span(entry_point, loader_class):
    loader = loader_class(SimpleProfiler())
    flags = {"limit_val_batches": 0} if entry_point == "fit" else {}
    trainer = pl.Trainer(max_epochs=1, profiler=loader.profiler, **flags, **QUIET)
    getattr(trainer, entry_point)(BoringModel(), loader)
    return loader.in_span


for entry_point in ("fit", "validate", "test", "predict"):
    control, seen = in_span(entry_point, Sized), in_span(entry_point, Unsized)
    print(f"{entry_point}, fetches inside a span: expected {control} as with a length, seen {seen}")
    assert (control, seen) == ([True, True, True], [False, True, True])
