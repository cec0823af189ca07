"""`last.ckpt` is the latest state, and `ckpt_path="last"` is this job's."""

import os
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
import pytorch_lightning
import torch

import reference_trainer
from reference_trainer import CheckpointError
from reference_trainer.callbacks import EarlyStopping, ModelCheckpoint
from reference_trainer.loggers import CSVLogger
from tests.programs import Regression, regression, trainer, with_hooks
from tests.trainer.helpers import Sized, callback

pytestmark = pytest.mark.filterwarnings("ignore:.*finds no checkpoint")


class Worsening(Regression):
    """Its first score is its best."""

    def __init__(self, **settings):
        super().__init__()
        self.save_hyperparameters()
        self.steps = []

    def training_step(self, batch):
        self.steps.append(self.global_step)
        self.log("score", float(self.global_step), on_step=False, on_epoch=True)
        return self.loss(batch)


class Another(Regression):
    pass


def job(*savers, dies_at=None, model=None, ckpt_path="last", **flags):
    """Train for five epochs of two steps, and return the module."""

    def die(self, trainer, *_):
        if trainer.global_step == dies_at:
            raise MemoryError

    model = Worsening() if model is None else model
    fitted = trainer(
        callbacks=[*savers, callback(on_train_batch_start=die)], enable_checkpointing=True, max_epochs=5, **flags
    )
    with suppress(MemoryError):
        fitted.fit(model, Sized(2), ckpt_path=ckpt_path)
    return model


def step_of(path):
    return torch.load(path)["global_step"]


@pytest.mark.parametrize(
    ("settings", "step"),
    [
        ({"monitor": "score", "save_last": True}, 6),
        ({"monitor": "score", "save_last": "link"}, 6),
        ({"monitor": "score", "save_last": True, "every_n_epochs": 2}, 4),
        ({"save_top_k": 0, "save_last": True}, 6),
        ({"every_n_epochs": 0, "save_last": True}, 6),
    ],
    ids=str,
)
def test_last_is_written_whenever_a_save_is_due(settings, step):
    job(ModelCheckpoint("saved", **settings), dies_at=7, ckpt_path=None)
    assert step_of("saved/last.ckpt") == step


def test_a_link_gives_way_to_a_file_and_leaves_its_target_alone():
    job(saver := ModelCheckpoint("saved", monitor="score", save_last="link"))
    assert (step_of(saver.best_model_path), step_of("saved/last.ckpt")) == (2, 10)


def test_the_end_of_training_is_an_occasion_too():
    job(ModelCheckpoint("saved", every_n_train_steps=4, save_last=True), ckpt_path=None)
    assert step_of("saved/last.ckpt") == 10


@pytest.mark.parametrize(
    ("settings", "first_step"),
    [
        ({}, 6),
        ({"monitor": "score"}, 6),
        ({"save_weights_only": True}, 6),
        ({"save_last": False}, 6),
        ({"save_last": False, "filename": "{val/loss:.2f}-{step}", "every_n_train_steps": 1, "save_top_k": -1}, 7),
    ],
    ids=str,
)
def test_a_restart_goes_on_without_save_last(settings, first_step):
    job(ModelCheckpoint("saved", **settings), dies_at=7)
    assert job(ModelCheckpoint("saved", **settings)).steps[0] == first_step
    assert job(ModelCheckpoint("saved", **settings)).steps == []


def test_the_file_of_a_run_that_was_not_started_as_a_job_is_named_and_not_taken():
    job(ModelCheckpoint("saved"), dies_at=7, ckpt_path=None)
    with pytest.raises(CheckpointError, match=r"epoch=2-step=6\.ckpt is from a run that may not have finished"):
        job(ModelCheckpoint("saved"))


def test_files_of_another_name_and_of_a_finished_run_are_no_obstacle():
    job(ModelCheckpoint("saved", "fold1-{epoch}"), dies_at=7, ckpt_path=None)
    job(ModelCheckpoint("saved", "fold2-{epoch}"), ckpt_path=None)
    assert job(ModelCheckpoint("saved", "fold2-{epoch}")).steps[0] == 0


@pytest.mark.parametrize("root", ["logs", "memory://logs"])
def test_a_new_version_does_not_start_over_beside_an_unfinished_one(root, tmp_path):
    root = f"{root}/{tmp_path.name}"
    job(logger=CSVLogger(root), dies_at=7)
    for _ in range(2):
        with pytest.raises(CheckpointError, match=r"version_0/checkpoints/last\.ckpt.*'version_0' as its version"):
            job(logger=CSVLogger(root))
    assert job(logger=CSVLogger(root, version="version_0")).steps[0] == 6
    assert job(logger=CSVLogger(root)).steps[0] == 0


def test_a_new_version_starts_beside_another_module_and_beside_a_run_that_stopped_early():
    job(logger=CSVLogger("logs"), model=Another(), dies_at=7)
    assert job(EarlyStopping("score", patience=1), logger=CSVLogger("logs")).steps == [0, 1, 2, 3]
    assert job(logger=CSVLogger("logs")).steps[0] == 0


@pytest.mark.parametrize(
    ("other", "difference"),
    [(Another, "its module is a Worsening"), (lambda: Worsening(optimizer={"lr": 0.2}), "it has optimizer/lr=0.1")],
)
@pytest.mark.parametrize("dirpath", ["saved", None])
def test_another_experiments_file_in_the_same_folder_is_refused(dirpath, other, difference):
    job(ModelCheckpoint(dirpath), model=Worsening(optimizer={"lr": 0.1}), dies_at=7)
    with pytest.raises(CheckpointError, match=rf"last\.ckpt, which is from another experiment: {difference}"):
        job(ModelCheckpoint(dirpath), model=other())


def test_each_of_two_experiments_in_one_folder_finds_its_own():
    for rate, step in ((0.1, 3), (0.2, 7)):
        job(ModelCheckpoint("saved", save_last=True), model=Worsening(rate=rate), dies_at=step, ckpt_path=None)
    assert job(ModelCheckpoint("saved", save_last=True), model=Worsening(rate=0.1)).steps[0] == 2


def test_the_circumstances_of_a_start_make_no_other_experiment():
    job(
        ModelCheckpoint("saved"),
        model=Worsening(rate=1, resume=None, num_workers=2, run_name="a", max_epochs=3),
        dies_at=7,
    )
    again = type("Patched", (Worsening,), {})(rate=1, resume="last", num_workers=0, run_name="b", max_epochs=5)
    assert job(ModelCheckpoint("saved"), model=again).steps[0] == 6


def test_evaluating_a_last_checkpoint_that_is_not_there_is_refused():
    with pytest.raises(CheckpointError, match="has not trained the module"):
        trainer(enable_checkpointing=True).test(Regression(), Sized(1), ckpt_path="last")


def test_the_best_so_far_stays_the_best_in_a_new_versions_folder():
    job(first := ModelCheckpoint(monitor="score", save_last=True), logger=CSVLogger("logs"), dies_at=5, ckpt_path=None)
    job(second := ModelCheckpoint(monitor="score"), logger=CSVLogger("logs"), ckpt_path=first.last_model_path)
    assert second.best_model_path == first.best_model_path
    assert step_of("logs/lightning_logs/version_1/checkpoints/last.ckpt") == 10


def test_a_folder_that_was_moved_is_the_same_job():
    def saver(folder):
        return ModelCheckpoint(folder, monitor="score", save_top_k=2, save_last=True)

    job(saver("before"), dies_at=7)
    shutil.move("before", "after")
    job(moved := saver("after"))
    assert sorted(os.listdir("after")) == ["epoch=0-step=2.ckpt", "epoch=1-step=4.ckpt", "last.ckpt"]
    assert Path(moved.best_model_path) == Path("after/epoch=0-step=2.ckpt").resolve()


def test_a_long_ranking_adds_no_record_to_a_file_and_both_trainers_go_on_with_it():
    def fit(library, steps, path=None):
        def training_step(self, batch, batch_idx):
            self.log("score", (self.global_step - 17.0) ** 2)
            return self.loss(batch)

        saver = library.callbacks.ModelCheckpoint("saved", "{step}", "score", save_top_k=-1, every_n_train_steps=1)
        model = with_hooks(regression(library), training_step=training_step)()
        trainer(library, callbacks=[saver], enable_checkpointing=True, max_steps=steps).fit(
            model, Sized(1), ckpt_path=path
        )
        return saver

    fit(reference_trainer, 30)
    records = [len(zipfile.ZipFile(f"saved/step={step}.ckpt").namelist()) for step in (20, 30)]
    assert records[0] == records[1]
    for library in (reference_trainer, pytorch_lightning):
        saver = fit(library, 32, "saved/step=30.ckpt")
        assert (Path(saver.best_model_path).name, saver.best_model_score, len(saver.best_k_models)) == (
            "step=18.ckpt",
            0,
            32,
        )
        assert library is pytorch_lightning or all(map(torch.is_tensor, saver.best_k_models.values()))


@pytest.mark.parametrize("name", ["model_name_or_path", "train_file", "warmup_steps", "lora_rank", "out_activation"])
def test_a_setting_whose_name_only_sounds_like_a_circumstance_tells_experiments_apart(name):
    job(ModelCheckpoint("saved"), model=Worsening(**{name: "one"}), dies_at=7)
    with pytest.raises(CheckpointError, match=f"it has {name}='one'"):
        job(ModelCheckpoint("saved"), model=Worsening(**{name: "two"}))


def test_so_does_a_rate_that_is_no_hyperparameter_and_a_subclass_after_a_finished_run():
    job(ModelCheckpoint("saved"))
    slower = Worsening()
    slower.configure_optimizers = lambda: torch.optim.SGD(slower.parameters(), 0.01)
    with pytest.raises(CheckpointError, match=r"began with SGD at \[0.1\], and this one with SGD at \[0.01\]"):
        job(ModelCheckpoint("saved"), model=slower)
    with pytest.raises(CheckpointError, match="this one a Variant"):
        job(ModelCheckpoint("saved"), model=type("Variant", (Worsening,), {})())
