"""`"ddp_spawn"` and `"ddp_fork"`: each call starts its ranks, and the calling process gets rank 0's results."""

import os
import pickle
import signal
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import torch

import reference_trainer as L
from tests.distributed.forks import caught, ddp, on_ranks
from tests.programs import Regression, loader, trainer, weights, with_hooks
from tests.trainer.children import exit_status

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Forking is safe only there.")


class Picklable(Regression):
    pass


def in_fresh_process(program):
    """The tests' own process may have run a backward pass, after which torch can refuse one in its forks."""

    def noting():
        warnings.simplefilter("ignore")
        try:
            outcome = (None, program())
        except BaseException:
            outcome = (traceback.format_exc(), None)
        Path("outcome").write_bytes(pickle.dumps(outcome))

    assert exit_status(noting) == 0
    problem, result = pickle.loads(Path("outcome").read_bytes())
    assert problem is None, problem
    return result


def forking(**flags):
    return trainer(**{"strategy": "ddp_fork", "devices": 2, "num_sanity_val_steps": 0, **flags})


def whole_job(build, folder, **more):
    saver = L.callbacks.ModelCheckpoint(monitor="val_loss")
    flags = {"callbacks": saver, "enable_checkpointing": True, "logger": L.loggers.CSVLogger(folder), "max_epochs": 2}
    model = Picklable(dropout=0.3)
    L.seed_everything(3, verbose=False)
    (running := build(**flags, **more)).fit(model, loader(shuffle=True), loader())
    fitted = weights(model), running.global_step, running.callback_metrics, running.state.finished
    best = os.path.relpath(saver.best_model_path, folder)
    return fitted, best, running.test(dataloaders=loader(), ckpt_path="best", verbose=False)


def test_the_caller_gets_what_rank_0_of_a_launched_job_has():
    launched = on_ranks(lambda: whole_job(ddp, "launched"))[0]
    assert in_fresh_process(lambda: whole_job(forking, "forked", strategy="ddp_notebook")) == launched
    # The tests' fork server is up by now. Its children get pickles as under "spawn", and start sooner.
    assert whole_job(forking, "spawned", strategy=L.strategies.DDPStrategy(start_method="forkserver")) == launched
    assert os.listdir("spawned/lightning_logs") == os.listdir("forked/lightning_logs") == ["version_0"]
    assert "RANK" not in os.environ


def test_a_failure_comes_back_with_each_ranks_traceback():
    def on_train_batch_start(self, batch, batch_idx):
        if self.global_rank == 1:
            raise LookupError("only here")

    def program():
        model = with_hooks(Regression, on_train_batch_start=on_train_batch_start)()
        return caught((fitting := forking()).fit, model, loader()), fitting.interrupted

    message, interrupted = in_fresh_process(program)
    assert interrupted
    assert all(part in message for part in ("ProcessRaisedException", "On rank 1", "LookupError: only here")), message


def test_a_signal_to_the_caller_stops_the_ranks_in_order():
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.global_rank == 0 and self.global_step == 1:
            os.kill(os.getppid(), signal.SIGTERM)

    def program():
        model = with_hooks(Regression, on_train_batch_end=on_train_batch_end)()
        fitting = forking(max_epochs=-1, enable_checkpointing=True)
        message = caught(fitting.fit, model, loader())
        return message, weights(model), signal.getsignal(signal.SIGTERM)

    message, kept, handler = in_fresh_process(program)
    assert (message, handler) == ("SystemExit: 143\n", signal.SIG_DFL)
    assert kept == weights(Regression.load_from_checkpoint("checkpoints/last.ckpt")) != weights(Regression())


def test_a_notebook_forks_unasked_and_hears_of_layers_that_only_the_ranks_have():
    def program():
        sys.ps1 = ">>> "
        model = with_hooks(Regression, configure_model=lambda self: setattr(self, "late", torch.nn.Linear(1, 1)))()
        with pytest.warns(UserWarning, match="2 weights that the module lacks.*'late.weight'"):
            return trainer(devices=2).predict(model, loader())

    assert in_fresh_process(program) is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda spawning: spawning.fit(Regression(), loader()), "gets a pickle.*top level"),
        (lambda spawning: spawning.predict(Picklable(), loader(), return_predictions=True), "BasePredictionWriter"),
        (lambda spawning: L.tuner.Tuner(spawning).lr_find(Picklable(), loader(), update_attr=False), "one device"),
        (lambda spawning: spawning.test(), "has run no module"),
    ],
)
def test_what_cannot_work_is_refused_before_a_process_starts(monkeypatch, call, message):
    monkeypatch.setattr("reference_trainer.trainer.spawning.start_processes", pytest.fail)
    with pytest.raises(L.MisconfigurationException, match=message):
        call(trainer(strategy="ddp_spawn_find_unused_parameters_true", devices=2))
