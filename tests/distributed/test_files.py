"""Only the first rank writes, and each rank has its profile."""

import os
import sys
import time
from pathlib import Path

import pytest
import torch

import reference_trainer as L
from reference_trainer.callbacks import ModelCheckpoint
from reference_trainer.profilers import Profile, SimpleProfiler
from reference_trainer.profilers.__main__ import main
from tests.distributed.forks import ddp, on_ranks, rank
from tests.programs import Regression, loader
from tests.trainer.helpers import module


def test_only_the_first_rank_writes_and_prints(capfd):
    class Model(Regression):
        def __init__(self, dropout=0.0):
            super().__init__(dropout)
            self.save_hyperparameters()

        def on_train_start(self):
            self.loggers[1].experiment.add_scalar("direct", 1.0)
            self.loggers[0].log_metrics({"direct": 1.0})
            self.loggers[1].log_hyperparams({"more": 1})
            self.print("Printed once.")

    def work():
        here, changes = os.getcwd(), []

        def audit(event, arguments):
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if writes or event in ("os.mkdir", "os.remove", "os.rename", "os.symlink"):
                changes.extend(each for each in map(str, arguments) if each.startswith(here))

        sys.addaudithook(audit)
        sys.stdout = sys.__stdout__
        saver = ModelCheckpoint(monitor="val_loss", filename="{epoch}-{val_loss:.4f}", save_last="link")
        loggers = [L.loggers.CSVLogger(here), L.loggers.TensorBoardLogger(here, name="board")]
        loud = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), True)
        fitted = ddp(max_epochs=3, logger=loggers, callbacks=saver, log_every_n_steps=1, **loud)
        fitted.fit(model := Model(), loader(), loader(seed=1))
        fitted.test(model, loader(), ckpt_path="best")
        sys.stdout.flush()
        return bool(changes), saver.best_model_path, fitted.log_dir

    first, second = on_ranks(work)
    assert (first[0], second[0]) == (True, False)
    assert first[1:] == second[1:]
    assert [str(each) for each in sorted(Path().glob("*/version_*"))] == ["board/version_0", "lightning_logs/version_0"]
    assert sorted(os.listdir(Path(first[1]).parent)) == [Path(first[1]).name, "last.ckpt"]
    assert torch.load(first[1])["state_dict"].keys() == Regression().state_dict().keys()
    printed = capfd.readouterr().out
    assert [printed.count(text) for text in ("Printed once.", "Results of test", "Epoch 2")] == [1, 1, 1]


def test_the_merged_profile_names_the_slowest_rank_and_shows_who_waits(capsys):
    def training_step(self, batch, batch_idx):
        if rank() == 1 and batch_idx == 0:
            while not Path("waiting").exists():
                time.sleep(0.01)
            time.sleep(1)
        return self.loss(batch)

    class Announcing(SimpleProfiler):
        def start(self, action_name):
            super().start(action_name)
            if action_name.endswith("wait_for_ranks") and any("backward" in name for name in self.current_actions):
                Path("waiting").touch()

    def work():
        profiler = Announcing("profiles", "run")
        ddp(profiler=profiler).fit(module(training_step=training_step), loader())
        return [profile.split() for profile in profiler.rank_profiles]

    splits, seen_by_second = on_ranks(work)
    assert splits == seen_by_second
    assert splits[0]["waiting"] >= 1 <= splits[1]["forward"]
    files = [f"profiles/fit-run-{number}.json" for number in (0, 1)]
    assert [Profile.load(file).split() for file in files] == [pytest.approx(split) for split in splits]
    view = Path("profiles/fit-run-ranks.txt").read_text()
    assert "Slowest: rank 1" in view
    assert "[Module]Regression.training_step" in view.partition("Slowest")[2].splitlines()[1]
    main(["--ranks", *files[::-1]])
    assert capsys.readouterr().out == view
    assert "waiting" in Profile.load(files[0]).compare(Profile([]))
    with pytest.raises(SystemExit):
        main(["--ranks", files[0]])
