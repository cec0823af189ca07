"""The built-in callbacks, where comparing with Lightning does not reach: time, failures and bad settings."""

import os
import pickle
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch

from reference_trainer import MisconfigurationException, Trainer
from reference_trainer.callbacks import (
    EarlyStopping,
    LearningRateMonitor,
    ModelCheckpoint,
    ModelSummary,
    Timer,
    TQDMProgressBar,
)
from tests.programs import Regression, trainer, weights
from tests.trainer.helpers import Recorder, Sized, callback, module


def saving(*callbacks, **flags):
    return trainer(callbacks=callbacks, enable_checkpointing=True, **flags)


def scoring(*scores, name="score", **methods):
    return module(on_train_epoch_end=lambda self: self.log(name, scores[self.current_epoch]), **methods)


def files(folder="."):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if not path.is_dir())


@pytest.fixture
def ticking(monkeypatch):
    """A callback under which each training batch takes one minute, and nothing else takes any time."""
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return callback(on_train_batch_start=lambda *args: now.insert(0, now[0] + 60))


@pytest.mark.parametrize("limit", ["00:00:03:00", timedelta(minutes=3), {"seconds": 130}])
def test_max_time(ticking, limit):
    timed = trainer(max_epochs=None, max_time=limit, callbacks=ticking)
    timed.fit(Regression(), Sized(2))
    assert (timed.global_step, timed.max_epochs) == (3, -1)


def test_time_before_a_checkpoint_counts(ticking):
    saving(ticking, Timer({"minutes": 5}), max_epochs=1).fit(Regression(), Sized(3))
    resumed = saving(ticking, timer := Timer({"minutes": 5}), max_epochs=9)
    resumed.fit(Regression(), Sized(3), ckpt_path="checkpoints/epoch=0-step=3.ckpt")
    assert (resumed.global_step, timer.time_elapsed(), timer.time_remaining()) == (5, 300, 0)


def test_a_timer_that_was_pickled_while_it_ran_does_not_count_the_time_since(ticking):
    timer, saved = Timer({"minutes": 5}), []
    pickling = callback(on_train_end=lambda *_: saved.append(pickle.dumps(timer)))
    trainer(callbacks=[ticking, timer, pickling], max_epochs=1).fit(Regression(), Sized(3))
    trainer(callbacks=ticking, max_epochs=1).fit(Regression(), Sized(9))
    loaded = pickle.loads(saved[0])
    assert loaded.time_elapsed() == 180
    again = trainer(callbacks=[ticking, loaded], max_epochs=9)
    again.fit(Regression(), Sized(3))
    assert again.global_step == 5


def test_validating_and_saving_by_the_clock(ticking):
    model, saver = Recorder(), ModelCheckpoint(".", "{step}", save_top_k=-1, train_time_interval=timedelta(minutes=4))
    saving(ticking, saver, val_check_interval={"minutes": 3}, max_epochs=2).fit(model, Sized(5), Sized(1))
    assert (model.validated, files()) == ([3, 6, 9], ["step=4.ckpt", "step=8.ckpt"])


@pytest.mark.parametrize("name", ["../../up", "/tmp/up", "a/../../up", "..\\..\\up"])
def test_no_metric_name_leads_out_of_the_checkpoint_folder(name):
    saving(ModelCheckpoint("a/b/c", f"{{{name}:.0f}}", monitor=name)).fit(scoring(1.0, name=name), Sized(1))
    (saved,) = map(Path, files())
    assert (str(saved.parent), saved.name[-9:]) == ("a/b/c", "up=1.ckpt")


def test_a_failed_save_keeps_the_earlier_best():
    def on_save_checkpoint(self, checkpoint):
        if self.current_epoch:
            raise OSError("disk full")

    saver = ModelCheckpoint(".", monitor="score")
    with pytest.raises(OSError, match="disk full"):
        saving(saver, max_epochs=2).fit(scoring(2.0, 1.0, on_save_checkpoint=on_save_checkpoint), Sized(1))
    assert files() == [Path(saver.best_model_path).name] == ["epoch=0-step=1.ckpt"]
    assert saver.best_model_score == 2


def test_a_checkpoint_cannot_get_a_file_outside_the_folder_deleted():
    saving(ModelCheckpoint("saved", "first")).fit(Regression(), Sized(1))
    Path("notes.txt").touch()
    edited = torch.load("saved/first.ckpt")
    next(iter(edited["callbacks"].values()))["best_model_path"] = "saved/../notes.txt"
    torch.save(edited, "saved/first.ckpt")
    saving(ModelCheckpoint("saved"), max_epochs=3).fit(Regression(), Sized(1), ckpt_path="saved/first.ckpt")
    assert files() == ["notes.txt", "saved/epoch=2-step=3.ckpt", "saved/first.ckpt"]


def test_last_as_a_link():
    saving(ModelCheckpoint(".", save_last="link"), max_epochs=2).fit(model := Regression(), Sized(1))
    assert (files(), os.readlink("last.ckpt")) == (["epoch=1-step=2.ckpt", "last.ckpt"], "epoch=1-step=2.ckpt")
    saving(ModelCheckpoint(".")).predict(loaded := Regression(), Sized(1), ckpt_path="last")
    assert weights(loaded) == weights(model)


def test_a_save_on_an_exception_resumes_to_the_same_weights():
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 2:
            raise KeyError

    with pytest.raises(KeyError):
        saving(ModelCheckpoint(".", save_on_exception=True)).fit(
            module(on_train_batch_start=on_train_batch_start), Sized(4)
        )
    with pytest.warns(UserWarning, match="middle of a batch"):
        saving().fit(resumed := Regression(), Sized(4), ckpt_path="epoch=0-step=2.ckpt")
    trainer().fit(whole := Regression(), Sized(4))
    assert weights(resumed) == weights(whole)


def test_without_a_module_the_best_checkpoint_is_evaluated():
    fitted = saving(ModelCheckpoint(".", monitor="score"), max_epochs=2)
    fitted.fit(model := scoring(1.0, 2.0), Sized(2))
    with pytest.warns(UserWarning, match="best checkpoint"):
        fitted.test(dataloaders=Sized(1), verbose=False)
    trainer().fit(after_one_epoch := Regression(), Sized(2))
    assert (Path(fitted.ckpt_path).name, weights(model)) == ("epoch=0-step=2.ckpt", weights(after_one_epoch))


def test_best_and_last_before_anything_is_saved():
    with pytest.raises(ValueError, match="has saved none"):
        saving().test(Regression(), Sized(1), ckpt_path="best")
    with pytest.raises(ValueError, match="no `ModelCheckpoint`"):
        trainer().test(Regression(), Sized(1), ckpt_path="best")
    with pytest.warns(UserWarning, match="finds no checkpoint"):
        (fresh := saving()).fit(Regression(), Sized(1), ckpt_path="last")
    assert (fresh.global_step, fresh.ckpt_path) == (1, None)


@pytest.mark.parametrize(
    ("watcher", "kind"), [(ModelCheckpoint, MisconfigurationException), (EarlyStopping, RuntimeError)]
)
def test_a_misspelt_monitor(watcher, kind):
    with pytest.raises(kind, match=r"'val_los'.*\['val_loss'\]"):
        saving(watcher(monitor="val_los")).fit(Regression(), Sized(1), Sized(1))


def test_a_saver_that_is_told_to_wait_for_a_validation_that_never_comes_is_pointed_out():
    with pytest.warns(UserWarning, match="after validation, but there is none"):
        saving(ModelCheckpoint(save_on_train_epoch_end=False)).fit(Regression(), Sized(1))
    assert files() == []


def test_without_a_validation_its_rhythm_does_not_keep_checkpoints_from_being_saved():
    saving(ModelCheckpoint(), check_val_every_n_epoch=2).fit(Regression(), Sized(1))
    assert files() == ["checkpoints/epoch=0-step=1.ckpt"]


@pytest.mark.parametrize(("save_last", "left"), [(None, ["checkpoints/last.ckpt"]), (False, [])])
def test_a_run_whose_monitor_is_never_logged_keeps_its_weights(save_last, left):
    with pytest.warns(UserWarning, match="has not been logged"):
        saving(ModelCheckpoint(monitor="absent", every_n_train_steps=1, save_last=save_last)).fit(
            Regression(), Sized(1)
        )
    assert files() == left


def test_verbose_callbacks_say_what_they_decide(capsys):
    watchers = ModelCheckpoint(monitor="score", verbose=True), EarlyStopping("score", patience=1, verbose=True)
    watchers[0].dirpath = "saved"
    saving(*watchers, max_epochs=5).fit(scoring(1.0, 2.0), Sized(1))
    assert capsys.readouterr().out.splitlines() == [
        "score is 1, the best so far.",
        "Step 1: score is 1, saved as saved/epoch=0-step=1.ckpt.",
        "score is 2, no improvement on 1 (1 of 1 checks). Stopping.",
        "Step 2: score is 2, not in the top 1.",
    ]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ModelCheckpoint(save_top_k=2), "needs a `monitor`"),
        (lambda: ModelCheckpoint(save_top_k=-2), "save_top_k"),
        (lambda: ModelCheckpoint(save_last="copy"), "save_last"),
        (lambda: ModelCheckpoint(every_n_epochs=-1), "every_n_epochs"),
        (lambda: ModelCheckpoint(every_n_epochs=1, every_n_train_steps=1), "only one of"),
        (lambda: ModelCheckpoint(train_time_interval=60), "timedelta"),
        (lambda: ModelCheckpoint("nowhere://bucket/run"), "fsspec cannot open"),
        (lambda: ModelCheckpoint(filename="{epoch:zz}"), "cannot format 'epoch'"),
        (lambda: EarlyStopping("score", mode="auto"), "mode"),
        (lambda: LearningRateMonitor("batch"), "logging_interval"),
        (lambda: Timer("1h"), "DD:HH:MM:SS"),
        (lambda: Trainer(callbacks=ModelCheckpoint(), enable_checkpointing=False), "enable_checkpointing"),
        (lambda: Trainer(callbacks=TQDMProgressBar(), enable_progress_bar=False), "enable_progress_bar"),
        (lambda: Trainer(callbacks=[TQDMProgressBar(), TQDMProgressBar()]), "only one progress bar"),
        (lambda: trainer(callbacks=LearningRateMonitor()).fit(Regression(), Sized(1)), "needs a logger"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(MisconfigurationException, match=message):
        build()


def test_the_summary_shows_sizes_and_changes_nothing(capsys):
    model = module(example_input_array=torch.ones(5, 3))
    model.net[0].requires_grad_(False).eval()
    model.net[1].p = 0.5
    before = torch.get_rng_state()
    trainer(callbacks=ModelSummary(max_depth=-1), max_epochs=0).fit(model, Sized(1))
    assert capsys.readouterr().out.splitlines() == [
        "Name   Type        Parameters  Mode   Input   Output",
        "net    Sequential          21  train  [5, 3]  [5, 1]",
        "net.0  Linear              16  eval   [5, 3]  [5, 4]",
        "net.1  Dropout              0  train  [5, 4]  [5, 4]",
        "net.2  Linear               5  train  [5, 4]  [5, 1]",
        "5 trainable and 16 frozen parameters, 0.0 MB",
    ]
    assert torch.equal(torch.get_rng_state(), before)
    assert not any(layer._forward_hooks for layer in model.modules())


def test_a_wrong_example_does_not_stop_training():
    fitted = trainer(enable_model_summary=True)
    with pytest.warns(UserWarning, match="example_input_array"):
        fitted.fit(model := module(example_input_array=torch.ones(1, 99)), Sized(1))
    assert (fitted.global_step, model.training) == (1, True)
