"""Runs one program on real Lightning and on the reference trainer, and compares everything that it could observe."""

import warnings

import pytorch_lightning
import torch

import reference_trainer
from tests import programs


class Observer:
    """Builds traced objects for one library. Each trace entry is a hook with the state that it saw."""

    def __init__(self, library):
        self.library = library
        self.trace = []
        self.metrics = []
        self.rows = []
        self.current = None
        self.model = None

    def _record(self, owner, name, host, args):
        trainer = self.current
        numbers = [each for each in args if isinstance(each, int | str)]
        mode = (self.model.training, torch.is_grad_enabled(), torch.is_inference_mode_enabled())
        self.trace.append((f"{owner}.{name}", trainer.global_step, trainer.current_epoch, numbers, mode))
        if owner == "module" and name in ("on_train_epoch_end", "on_validation_end"):
            if trainer.sanity_checking and len(trainer.num_sanity_val_batches) > 1:
                return  # Lightning publishes a sanity check's metrics only where it has one loader.
            self.metrics.append({key: float(value) for key, value in trainer.callback_metrics.items()})

    def module(self, skip=(), dropout=0.0, **methods):
        base = programs.with_hooks(programs.regression(self.library), **methods)
        self.model = programs.traced(base, "module", self._record, skip)(dropout)
        return self.model

    def datamodule(self, **methods):
        base = programs.with_hooks(self.library.LightningDataModule, **methods)
        return programs.traced(base, "datamodule", self._record)()

    def logger(self):
        def log_metrics(_, metrics, step):
            self.rows.append({**metrics, "at step": step})

        methods = {"name": "rows", "version": 0, "log_hyperparams": lambda *args, **kwargs: None}
        return type("Rows", (self.library.loggers.Logger,), {"log_metrics": log_metrics, **methods})()

    def trainer(self, callback_methods=None, **flags):
        base = programs.with_hooks(self.library.Callback, **(callback_methods or {}))
        callback = programs.traced(base, "callback", self._record)()
        self.current = programs.trainer(self.library, callbacks=[callback], **flags)
        return self.current


def observe(library, program):
    observer = Observer(library)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        observer.result = program(observer)
    return observer


def assert_same(program):
    """Returns what the program returned on the reference trainer, and on Lightning."""
    theirs, ours = observe(pytorch_lightning, program), observe(reference_trainer, program)
    assert len(ours.trace) > 5
    assert ours.trace == theirs.trace
    assert programs.weights(ours.model) == programs.weights(theirs.model)
    assert (ours.current.global_step, ours.current.current_epoch) == (
        theirs.current.global_step,
        theirs.current.current_epoch,
    )
    assert ours.metrics == theirs.metrics
    assert ours.rows == theirs.rows
    return ours.result, theirs.result


def on_both(program):
    """Return what `program` gives for the reference trainer, which has to equal what it gives for Lightning."""
    ours = program(reference_trainer)
    assert ours == program(pytorch_lightning)
    return ours
