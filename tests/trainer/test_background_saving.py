"""With `AsyncCheckpointIO`, training goes on during a write, and the files are those of a run that waits."""

import os
import signal
import threading
from contextlib import chdir
from pathlib import Path

import pytest
import torch

from reference_trainer.callbacks import ModelCheckpoint
from reference_trainer.plugins import AsyncCheckpointIO, TorchCheckpointIO
from tests.programs import Regression, trainer
from tests.trainer.helpers import Sized, callback


class Gated(TorchCheckpointIO):
    """A disk that writes nothing until it is let, and that is full from a given write on."""

    def __init__(self, full_at=None):
        self.let, self.full_at, self.writes = threading.Event(), full_at, 0

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        assert self.let.wait(60)
        self.writes += 1
        if self.writes == self.full_at:
            raise OSError("The disk is full.")
        super().save_checkpoint(checkpoint, path)


def fit(storage, *callbacks, **flags):
    fitted = trainer(plugins=storage, callbacks=list(callbacks), enable_checkpointing=True, **flags)
    fitted.fit(Regression(), Sized(4), Sized(1))
    return fitted


def saved():
    files = {path.name: torch.load(path) for path in Path("saved").iterdir()}
    return {name: repr([each["state_dict"], each["optimizer_states"]]) for name, each in files.items()}


def test_later_steps_run_before_the_write_and_leave_no_trace_in_it():
    disk, steps_before_write = Gated(), []

    def on_train_end(self, trainer, module):
        steps_before_write.append((trainer.global_step, disk.writes))
        disk.let.set()

    fit(AsyncCheckpointIO(disk), ModelCheckpoint("saved", every_n_train_steps=3), callback(on_train_end=on_train_end))
    assert steps_before_write == [(4, 0)]
    in_background = saved()
    Path("waiting").mkdir()
    with chdir("waiting"):
        fit(None, ModelCheckpoint("saved", every_n_train_steps=3))
        assert saved() == in_background


@pytest.mark.parametrize(
    "saving",
    [
        {"monitor": "val_loss", "save_top_k": 2, "save_last": True, "filename": "best"},
        {"every_n_train_steps": 1, "save_top_k": -1, "filename": "each"},
        {"every_n_train_steps": 1, "save_last": "link"},
    ],
)
def test_the_same_files_are_kept(saving):
    outcomes = []
    for folder, storage in (("waiting", None), ("background", AsyncCheckpointIO())):
        os.mkdir(folder)
        with chdir(folder):
            fit(storage, ModelCheckpoint("saved", **saving), max_epochs=4)
            outcomes.append(saved())
    assert outcomes[1] == outcomes[0]


@pytest.mark.parametrize("full_at", [2, 4])
def test_a_failed_write_is_raised_and_displaces_nothing(full_at):
    (disk := Gated(full_at)).let.set()
    with pytest.raises(OSError, match="The disk is full"):
        fit(AsyncCheckpointIO(disk), ModelCheckpoint("saved", "{step}", every_n_train_steps=1))
    assert list(saved()) == [f"step={full_at - 1}.ckpt"]


@pytest.mark.usefixtures("guarded_signals")
@pytest.mark.parametrize("hook", ["on_train_batch_start", "teardown"])
def test_a_signal_ends_the_run_only_once_its_file_is_safe(hook):
    threading.Timer(0.2, (disk := Gated()).let.set).start()
    with pytest.raises(SystemExit):
        fit(
            AsyncCheckpointIO(disk),
            ModelCheckpoint("saved"),
            callback(**{hook: lambda *_: signal.raise_signal(signal.SIGTERM)}),
        )
    assert "last.ckpt" in saved()


def test_a_save_outside_a_run_waits():
    fit(AsyncCheckpointIO()).save_checkpoint("after.ckpt")
    assert torch.load("after.ckpt")["global_step"] == 4
