"""Whatever stops a save, the earlier checkpoints stay whole."""

import errno
import os
import resource
import signal
import tempfile
from pathlib import Path

import pytest

from reference_trainer._checkpoint_io.files import read_checkpoint, write_checkpoint
from reference_trainer.callbacks import ModelCheckpoint
from tests.programs import Regression, trainer
from tests.trainer.children import exit_status
from tests.trainer.helpers import Sized, callback

FIRST, SECOND = "epoch=0-step=2.ckpt", "epoch=1-step=4.ckpt"


def fit(before_second_epoch=lambda: None, folder="saved", **saving):
    sabotage = callback(on_train_epoch_start=lambda _, trainer, model: trainer.current_epoch and before_second_epoch())
    callbacks = [sabotage, ModelCheckpoint(folder, **saving)]
    trainer(max_epochs=2, callbacks=callbacks, enable_checkpointing=True).fit(Regression(), Sized(2))


def steps_in(folder="saved"):
    return {path.name: read_checkpoint(path, weights_only=True)["global_step"] for path in Path(folder).glob("*.ckpt")}


def partial_files(folder="saved"):
    return [path for path in Path(folder).iterdir() if path.suffix != ".ckpt"]


def limit_files_to(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


@pytest.mark.parametrize("size", [1, 5_000, 30_000])
def test_killed_partway_through_the_file(size):
    def die_at_that_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        limit_files_to(size)

    assert exit_status(lambda: fit(die_at_that_size, save_last=True)) == -signal.SIGXFSZ
    assert steps_in() == {FIRST: 2, "last.ckpt": 2}
    assert [path.stat().st_size for path in partial_files()] == [size]
    fit()
    assert partial_files() == []


@pytest.mark.parametrize("save_last", [True, "link"])
@pytest.mark.parametrize(("call", "nth"), [("fsync", 1), ("replace", 1), ("fsync", 2), ("replace", 2), ("unlink", 2)])
def test_killed_after_each_step_of_a_save(call, nth, save_last):
    def die_after_that_call():
        original, calls = getattr(os, call), []

        def fatal(*args, **kwargs):
            try:
                original(*args, **kwargs)
            finally:
                calls.append(call)
                if len(calls) == nth:
                    os.kill(os.getpid(), signal.SIGKILL)

        setattr(os, call, fatal)

    assert exit_status(lambda: fit(die_after_that_call, save_last=save_last)) == -signal.SIGKILL
    found = steps_in()
    assert found.pop("last.ckpt") in (2, 4)
    assert found in ({FIRST: 2}, {FIRST: 2, SECOND: 4}, {SECOND: 4})


def test_a_file_that_is_being_written_is_not_taken_for_an_orphan(monkeypatch):
    def save_another(descriptor):
        monkeypatch.undo()
        write_checkpoint({"state_dict": {}, "global_step": 2}, folder / "inner.ckpt")

    folder = Path("saved").resolve()
    monkeypatch.setattr(os, "fsync", save_another)
    write_checkpoint({"state_dict": {}, "global_step": 1}, folder / "outer.ckpt")
    assert steps_in(folder) == {"outer.ckpt": 1, "inner.ckpt": 2}


def fails_naming(number, path, program):
    def checked():
        with pytest.raises(OSError, match="Could not save the checkpoint") as raised:
            program()
        assert (raised.value.errno, raised.value.filename) == (number, str(path.resolve()))

    return exit_status(checked) == 0


@pytest.mark.parametrize("size", [0, 5_000, 30_000])
def test_no_room_for_the_file(size):
    assert fails_naming(errno.EFBIG, Path("saved", SECOND), lambda: fit(lambda: limit_files_to(size)))
    assert (steps_in(), partial_files()) == ({FIRST: 2}, [])


def test_a_folder_that_is_read_only():
    with tempfile.TemporaryDirectory() as folder:

        def forbid():
            os.chmod(folder, 0o555)
            if os.getuid() == 0:  # Permissions do not bind root.
                os.setuid(65534)

        assert fails_naming(errno.EACCES, Path(folder, SECOND), lambda: fit(forbid, folder))
        assert (steps_in(folder), partial_files(folder)) == ({FIRST: 2}, [])
        os.chmod(folder, 0o700)
