"""SIGTERM and SIGINT end a run at a batch boundary, with a checkpoint that resumes exactly."""

import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from reference_trainer import seed_everything
from reference_trainer.callbacks import ModelCheckpoint
from tests.conftest import ROOT
from tests.programs import Regression, trainer, weights
from tests.trainer.children import exit_status
from tests.trainer.helpers import Recorder, Sized, callback, module
from tests.trainer.noisy import Noisy, shuffled

pytestmark = [
    pytest.mark.filterwarnings("error:Resuming", "ignore:This DataLoader will create"),
    pytest.mark.usefixtures("guarded_signals"),
]

STATUS = {signal.SIGTERM: 143, signal.SIGINT: 130}


def sender(hook, nth, send=lambda: signal.raise_signal(signal.SIGTERM), **methods):
    calls = []

    def method(self, *args):
        calls.append(hook)
        if len(calls) == nth:
            send()

    return callback(**{hook: method}, **methods)


def fit(model, *callbacks, path=None, **saving):
    seed_everything(0 if path is None else 1, verbose=False)
    callbacks = [*callbacks, ModelCheckpoint("saved", **saving)]
    flags = {"max_epochs": 2, "accumulate_grad_batches": 3, "num_sanity_val_steps": 0}
    trainer(callbacks=callbacks, enable_checkpointing=True, **flags).fit(model, ckpt_path=path)
    return model


@pytest.mark.parametrize(
    ("hook", "nth", "steps"),
    [
        ("on_train_start", 1, 0),
        ("on_before_backward", 2, 2),
        ("on_train_batch_start", 4, 4),
        ("on_validation_batch_start", 1, 4),
        ("on_train_epoch_end", 1, 4),
        ("on_before_optimizer_step", 3, 7),
        ("on_train_epoch_end", 2, 8),
    ],
)
def test_the_batch_is_finished_and_the_run_resumes_exactly(hook, nth, steps):
    whole, head, tail = (Noisy(val=lambda: shuffled(count=4)) for _ in range(3))
    fit(whole)
    with pytest.raises(SystemExit) as raised:
        fit(head, sender(hook, nth), save_weights_only=True)
    assert raised.value.code == 143
    assert sum(event[0] == "train" for event in head.events) == steps
    fit(tail, path="last")
    redone = hook == "on_validation_batch_start"  # That validation had got through one batch.
    assert head.events[: len(head.events) - redone] + tail.events == whole.events
    assert weights(tail) == weights(whole)


@pytest.mark.parametrize("number", STATUS)
@pytest.mark.parametrize("group", [False, True], ids=["process", "group"])
def test_a_real_process_with_loader_workers(number, group):
    def new_model():
        return Noisy(lambda: shuffled(count=24, num_workers=1))

    def send():
        (os.killpg if group else os.kill)(os.getpid(), number)

    listener = sender("on_before_backward", 2, send, teardown=lambda self, *args: Path("torn down").touch())
    assert exit_status(lambda: fit(new_model(), listener)) == STATUS[number]
    assert Path("torn down").exists()
    assert torch.load("saved/last.ckpt")["loops"]["hookspec"]["progress"]["batches"] == 2
    assert weights(fit(new_model(), path="last")) == weights(fit(new_model()))


def test_workers_that_the_signal_kills_during_a_fetch_do_not_cost_the_checkpoint():
    class Fatal(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            if index == 2:
                while not Path("trained").exists():
                    time.sleep(0.01)
                os.killpg(0, signal.SIGTERM)
            return torch.ones(3), torch.ones(1)

    class Announcing(torch.utils.data.DataLoader):
        def __iter__(self):
            batches = super().__iter__()
            yield from (next(batches), next(batches))
            Path("trained").touch()
            yield from batches

    def program():
        fit(Noisy(lambda: Announcing(Fatal(), num_workers=1)))

    assert exit_status(program) == 143
    assert torch.load("saved/last.ckpt")["loops"]["hookspec"]["progress"]["batches"] == 2


JOB = """
import os, signal, time
from tests.trainer.test_signals import Noisy, fit, sender

def time_is_up():
    os.kill(os.getppid(), signal.SIGALRM)
    time.sleep(0.5)

fit(Noisy(), sender("on_before_backward", 2, time_is_up))
"""


@pytest.mark.skipif(not shutil.which("timeout"), reason="needs GNU timeout")
def test_under_gnu_timeout_which_signals_the_job_and_then_its_group():
    command = ["timeout", "--preserve-status", "600", sys.executable, "-c", JOB]
    assert subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=False).returncode == 143
    assert torch.load("saved/last.ckpt")["loops"]["hookspec"]["progress"]["batches"] == 2


def test_a_second_signal_stops_at_once():
    def send():
        signal.raise_signal(signal.SIGINT)
        time.sleep(1.1)
        signal.raise_signal(signal.SIGINT)

    model, told = Noisy(), []
    with pytest.raises(SystemExit, match="130"):
        fit(model, sender("on_train_batch_start", 2, send, teardown=lambda self, *args: told.append("teardown")))
    assert (len(model.events), told, Path("saved").exists()) == (1, ["teardown"], False)


@pytest.mark.parametrize(("hook", "steps"), [("setup", 0), ("on_train_batch_start", 1), ("teardown", 3)])
def test_without_checkpointing_nothing_is_written_and_no_signal_is_lost(hook, steps):
    model = Recorder()
    with pytest.raises(SystemExit, match="143"):
        trainer(callbacks=sender(hook, 1)).fit(model, Sized(3))
    assert (len(model.trained), list(Path().iterdir())) == (steps, [])


def test_an_evaluation_stops_before_its_next_batch():
    model = Recorder()
    with pytest.raises(SystemExit, match="143"):
        trainer(callbacks=sender("on_validation_batch_start", 2)).validate(model, Sized(5))
    assert len(model.validated) == 2


def test_a_run_inside_another_leaves_stopping_to_the_outer():
    def on_train_batch_start(self, batch, batch_idx):
        trainer(callbacks=sender("on_test_batch_start", 1)).test(Regression(), Sized(2), verbose=False)

    outer = trainer()
    with pytest.raises(SystemExit, match="143"):
        outer.fit(module(on_train_batch_start=on_train_batch_start), Sized(3))
    assert outer.global_step == 1


def test_an_ignored_signal_stays_ignored():
    earlier, fitted = signal.signal(signal.SIGTERM, signal.SIG_IGN), trainer(callbacks=sender("on_train_start", 1))
    fitted.fit(Regression(), Sized(2))
    assert (signal.signal(signal.SIGTERM, earlier), fitted.global_step) == (signal.SIG_IGN, 2)


def test_off_the_main_thread():
    fitted = trainer()
    with ThreadPoolExecutor() as pool:
        pool.submit(fitted.fit, Regression(), Sized(2)).result()
    assert fitted.global_step == 2
