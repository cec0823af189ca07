"""Combinations of trainer flags and callback settings, drawn by Hypothesis from a fixed seed."""

import math

import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import reference_trainer
from tests.differential.scripts import assert_same_outcome, trainer
from tests.differential.test_flags import CHOICES, configure_optimizers
from tests.programs import loader, regression, with_hooks


def options(**choices):
    return st.fixed_dictionaries({name: st.sampled_from(values) for name, values in choices.items()})


FLAGS = options(**CHOICES | {"max_epochs": [4, 2], "max_steps": [-1, -1, 7, 12], "min_epochs": [None, 2]})
SAVERS = st.builds(
    lambda *parts: {name: value for part in parts for name, value in part.items()},
    options(monitor=[None], save_top_k=[1, -1, 0])
    | options(monitor=["score", "loss", "step"], save_top_k=[1, 2, -1], mode=["min", "max"]),
    st.sampled_from([{}, {"every_n_epochs": 2}, {"every_n_train_steps": 2}, {"every_n_train_steps": 3}]),
    options(
        filename=[None, "fixed", "{epoch:02d}_{score:.1f}", "{step}/{loss}"],
        save_last=[None, True],
        auto_insert_metric_name=[True, False],
        save_on_train_epoch_end=[None, None, True, False],
        enable_version_counter=[True, True, False],
        save_weights_only=[False, True],
    ),
)
STOPPERS = st.none() | options(
    patience=[1, 2],
    min_delta=[0.0, 1.5],
    mode=["min", "max"],
    check_finite=[True, False],
    stopping_threshold=[None, None, 1.5],
    divergence_threshold=[None, None, 2.5],
    check_on_train_epoch_end=[None, True, False],
)
SCORES = st.lists(st.sampled_from([1.0, 2.0, 3.0, 4.0, 0.5, math.nan]), min_size=5, max_size=5)


def on_current_values(flags, saver, stopper):
    """Without what makes Lightning decide on a stale value. There the two differ, as `test_differences.py` shows."""
    if flags["val_check_interval"] == 1:  # It takes that for once an epoch.
        flags = flags | {"val_check_interval": 2}
    if saver["monitor"] == "score":
        saver = {name: value for name, value in saver.items() if name != "every_n_train_steps"}
        if flags["max_steps"] > 0 or flags["val_check_interval"] or flags["check_val_every_n_epoch"] > 1:
            saver["save_on_train_epoch_end"] = False
    if stopper and (flags["max_steps"] > 0 or flags["check_val_every_n_epoch"] > 1):
        stopper = stopper | {"check_on_train_epoch_end": False}
    return flags | {"min_epochs": None} if stopper else flags, saver, stopper


@seed(5)
@settings(
    max_examples=60, deadline=None, database=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
)
@given(FLAGS, SAVERS, STOPPERS, SCORES, st.sampled_from([None, "step", "epoch"]))
def test_drawn_flags_and_callbacks(flags, saver, stopper, scores, lr_interval):
    flags, saver, stopper = on_current_values(flags, saver, stopper)

    def training_step(self, batch):
        self.log("loss", loss := self.loss(batch), on_epoch=True)
        return loss

    def on_validation_epoch_end(self):
        self.log("score", scores[self.global_step % len(scores)])

    def script(library):
        callbacks = [library.callbacks.ModelCheckpoint(**saver), library.callbacks.LearningRateMonitor(lr_interval)]
        callbacks += [library.callbacks.EarlyStopping("score", strict=False, **stopper)] if stopper else []
        hooks = {each.__name__: each for each in (training_step, on_validation_epoch_end, configure_optimizers)}
        run = trainer(library, callbacks, **flags)
        run.fit(with_hooks(regression(library), **hooks)(0.3), loader(5, shuffle=True), loader(3, short_last=True))
        if saver["save_last"] and library is reference_trainer:  # Lightning's may be older.
            assert torch.load(run.checkpoint_callback.last_model_path)["global_step"] == run.global_step
        return run, [(each.wait_count, each.best_score, each.stopped_epoch) for each in run.early_stopping_callbacks]

    assert_same_outcome(script, names_only="last.ckpt")
