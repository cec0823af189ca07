"""Eleven hooks of a strategy, and fourteen of a precision plugin, run without a profiler row."""

import contextlib
import functools
import logging
import tempfile

import pytorch_lightning as pl
import torch
from pytorch_lightning.demos.boring_classes import BoringModel
from pytorch_lightning.plugins import Precision
from pytorch_lightning.profilers import SimpleProfiler
from pytorch_lightning.strategies import SingleDeviceStrategy

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}
HOOKS = {
    "Strategy": """lightning_module_state_dict load_checkpoint load_model_state_dict load_optimizer_state_dict
        on_exception optimizer_state optimizer_step post_backward post_training_step pre_backward save_checkpoint""",
    "Precision": """backward clip_gradients convert_input load_state_dict on_load_checkpoint on_save_checkpoint
        optimizer_step post_backward pre_backward predict_step_context state_dict test_step_context
        train_step_context val_step_context""",
}


def watch(owner, component):
    def call(hook, method, *args, **kwargs):
        ran[owner].add(hook)
        return method(*args, **kwargs)

    for hook in HOOKS[owner].split():
        setattr(component, hook, functools.partial(call, hook, getattr(component, hook)))
    return component


ran, profiler, precision = {owner: set() for owner in HOOKS}, SimpleProfiler(), Precision()
precision.state_dict = lambda: {"value": 1}  # An empty state is never loaded.
strategy = watch("Strategy", SingleDeviceStrategy(precision_plugin=watch("Precision", precision)))
model, batches = BoringModel(), torch.utils.data.DataLoader(torch.ones(2, 32))
trainer = pl.Trainer(max_epochs=1, gradient_clip_val=0.5, strategy=strategy, profiler=profiler, **QUIET)
trainer.fit(model, batches, batches)
with tempfile.TemporaryDirectory() as folder:
    trainer.save_checkpoint(f"{folder}/last.ckpt")
    trainer.fit(model, batches, batches, ckpt_path=f"{folder}/last.ckpt")
trainer.test(model, batches, verbose=False)
trainer.predict(model, batches)
model.on_predict_start = lambda: 1 / 0
with contextlib.suppress(ZeroDivisionError):
    trainer.predict(model, batches)

control = len(profiler.recorded_durations["[Strategy]SingleDeviceStrategy.backward"])
print(f"control, the strategy's backward: expected 2 records, seen {control}")
assert control == 2
for owner, hooks in HOOKS.items():
    with_rows = ran[owner] & {row.rpartition(".")[2] for row in profiler.recorded_durations if owner in row}
    print(f"{owner}: expected rows for the {len(ran[owner])} hooks that ran, seen {len(with_rows)}")
    assert (ran[owner], with_rows) == (set(hooks.split()), set())
