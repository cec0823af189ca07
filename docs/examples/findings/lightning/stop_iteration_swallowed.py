"""A `StopIteration` from a hook is taken for the end of the data, so `fit` returns as if all were well."""

import logging

import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


def outcome(hook, error):
    def fail(*args, **kwargs):
        raise error

    model, trainer = BoringModel(), pl.Trainer(max_epochs=2, limit_train_batches=3, limit_val_batches=0, **QUIET)
    setattr(model, hook, fail)
    try:
        trainer.fit(model)
    except Exception as raised:
        return type(raised).__name__
    return f"a normal return after {trainer.global_step} of 6 steps"


control = outcome("on_train_batch_start", ValueError)
print(f"control, on_train_batch_start: expected ValueError, seen {control}")
hooks = ("on_train_epoch_start", "on_before_batch_transfer", "on_train_batch_start", "training_step")
seen = {hook: outcome(hook, StopIteration) for hook in hooks}
for hook, result in seen.items():
    print(f"{hook}: expected an exception, seen {result}")
assert control == "ValueError"
assert set(seen.values()) == {"a normal return after 0 of 6 steps"}
