"""However often and wherever a job is stopped, it ends as the uninterrupted job does."""

import os
import signal
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from reference_trainer import Callback, seed_everything
from reference_trainer.callbacks import EarlyStopping, ModelCheckpoint
from reference_trainer.loggers import CSVLogger, TensorBoardLogger
from tests.programs import trainer, weights, with_hooks
from tests.trainer.children import exit_status
from tests.trainer.helpers import Recorder, Sized, callback, module
from tests.trainer.logs import board_points, table_rows
from tests.trainer.noisy import LOADERS, Noisy, draw
from tests.trainer.shuffling import SHUFFLING
from tests.trainer.streams import STREAMS

pytestmark = [
    pytest.mark.filterwarnings("ignore", "error:Resuming"),
    pytest.mark.usefixtures("guarded_signals"),
]

HOOKS = [
    *("setup", "on_fit_start", "on_sanity_check_start", "on_train_start", "on_train_epoch_start"),
    *("on_train_batch_start", "on_before_backward", "on_before_optimizer_step", "on_train_batch_end"),
    *("on_validation_start", "on_validation_batch_end", "on_validation_end", "on_train_epoch_end"),
    *("on_save_checkpoint", "on_load_checkpoint", "on_train_end", "on_fit_end", "teardown"),
]
SAVERS = {
    "ranked": lambda: [ModelCheckpoint("saved", monitor="val_mean", save_top_k=2, save_last=True)],
    "linked": lambda: [ModelCheckpoint("saved", monitor="val_mean", save_last="link")],
    "every": lambda: [ModelCheckpoint("saved", every_n_train_steps=2, save_top_k=-1, save_last=True)],
    "ranked by step": lambda: [
        ModelCheckpoint("saved", monitor="val_mean", every_n_train_steps=3, save_top_k=2, save_last=True)
    ],
    "unasked": lambda: [ModelCheckpoint("saved", monitor="val_mean", save_top_k=2)],
    "two": lambda: [
        ModelCheckpoint("saved", "best-{step}", monitor="val_mean"),
        ModelCheckpoint("saved", every_n_train_steps=3, save_last=True),
    ],
}
DATA = {**LOADERS, **STREAMS, **SHUFFLING}
JOBS = st.fixed_dictionaries(
    {
        "loader": st.sampled_from([*LOADERS, *STREAMS]) | st.sampled_from(list(SHUFFLING)),
        "thaws_in": st.sampled_from([None, "on_train_batch_start", "on_validation_end", "on_train_epoch_end"]),
        "log_every_n_steps": st.sampled_from([1, 2]),
        "savers": st.sampled_from(list(SAVERS)),
        "patience": st.sampled_from([None, 1, 2]),
        "max_steps": st.sampled_from([-1, 4, 6, 9]),
        "min_epochs": st.sampled_from([None, 3]),
        "accumulate_grad_batches": st.sampled_from([1, 3]),
        "val_check_interval": st.sampled_from([None, 2, 3]),
        "limit_train_batches": st.sampled_from([None, None, 3]),
    }
)
STOPS = st.tuples(
    st.sampled_from(HOOKS),
    st.integers(1, 4),
    st.sampled_from(["SIGTERM", "SIGINT", "SIGUSR1", "SIGKILL", "SIGKILL"]),
    st.integers(1, 2),
)


class Signaller(Callback):
    def __init__(self, hook, nth, name="SIGTERM", times=1):
        self.calls = 0

        def count(*_):
            self.calls += 1
            for _ in range(times if self.calls == nth else 0):
                os.kill(os.getpid(), getattr(signal, name))

        setattr(self, hook, count)


class Job(Noisy):
    """Notes a validation once it is complete, since one that was cut off is run again."""

    def __init__(self, loader, thaws_in):
        super().__init__(DATA[loader], lambda: LOADERS["shuffled"](count=4))
        self.thaws_in = thaws_in
        self.net[0].requires_grad_(thaws_in is None)
        self.register_buffer("teacher", torch.zeros(1, 4))

    def thaw(self, hook):
        if hook == self.thaws_in and self.global_step >= 2:
            self.net[0].requires_grad_(True)
            self.thaws_in = None

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 2:
            self.thaw("on_train_batch_start")
        if batch_idx == 0:
            self.log("first_draw", draw())

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.teacher.lerp_(self.net[2].weight.detach(), 0.5)
        self.log("teacher", self.teacher.sum())

    def validation_step(self, batch):
        loss = self.loss(batch) + torch.rand(())
        self.val_mean(loss)
        self.log("val_mean", self.val_mean)
        self.log("val_step", loss, on_step=True, on_epoch=False)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.events.append(("validate", self.global_step, self.trainer.callback_metrics["val_mean"].item()))
            if self.current_epoch == 0:
                self.thaw("on_validation_end")

    def on_train_epoch_end(self):
        super().on_train_epoch_end()
        if self.current_epoch == 0:
            self.thaw("on_train_epoch_end")
        if reshuffle := getattr(getattr(self.trainer.train_dataloader, "dataset", None), "reshuffle", None):
            reshuffle()

    def on_train_end(self):
        self.events.append(("end",))


def attempt(stop, loader, thaws_in, savers, patience, **flags):
    """Start the job. Returns its module, its first saver, and whether it came to its end."""
    seed_everything(0, verbose=False)
    model = Job(loader, thaws_in)
    callbacks = SAVERS[savers]() + ([EarlyStopping("val_mean", patience=patience, strict=False)] if patience else [])
    fitted = trainer(
        callbacks=callbacks + ([Signaller(*stop)] if stop else []),
        logger=[CSVLogger("logs", "table", 0), TensorBoardLogger("logs", "board", 0, default_hp_metric=False)],
        enable_checkpointing=True,
        max_epochs=4,
        **flags,
    )
    try:
        fitted.fit(model, ckpt_path="last")
    except SystemExit as stopped:
        assert stopped.code == 128 + getattr(signal, stop[2])  # noqa: PT017
        return model, callbacks[0], False
    return model, callbacks[0], True


def run_to_the_end(stops, job):
    events = []
    for stop in [*stops, None]:
        if stop and stop[2] == "SIGKILL":
            assert exit_status(partial(attempt, stop, **job)) in (0, -signal.SIGKILL)
            continue
        model, best, has_ended = attempt(stop, **job)
        events += model.events
        if has_ended:
            break
    return {
        "events": events,
        "weights": weights(model),
        "files": sorted(os.listdir("saved")),
        "ranking": {Path(path).name: score.item() for path, score in best.best_k_models.items()},
        "best": Path(best.best_model_path).name,
        "table": table_rows("logs/table/version_0"),
        "board": board_points("logs/board/version_0"),
    }


@settings(max_examples=int(os.environ.get("RESTART_EXAMPLES", 40)), derandomize=True, database=None, deadline=None)
@given(JOBS, st.lists(STOPS, min_size=1, max_size=6))
def test_a_job_that_is_restarted_many_times_ends_as_the_uninterrupted_one(job, stops):
    outcomes = []
    for some in ([], stops):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            outcomes.append(run_to_the_end(some, job))
    if any(stop[2] == "SIGKILL" for stop in stops):  # The steps since the latest checkpoint are done again.
        del outcomes[0]["events"], outcomes[1]["events"]
    assert outcomes[0]["table"]
    assert outcomes[1] == outcomes[0]


def start(model, *callbacks, loader=None, **flags):
    fitted = trainer(callbacks=list(callbacks), enable_checkpointing=True, num_sanity_val_steps=0, **flags)
    fitted.fit(model, Sized(4) if loader is None else loader, Sized(1), ckpt_path="last")
    return fitted


def flat():
    return module(validation_step=lambda self, batch: self.log("score", 1.0))


def test_the_validation_due_at_the_step_limit_is_left_to_the_restart():
    flags, resumed = {"max_steps": 2, "val_check_interval": 2}, Recorder()
    with pytest.raises(SystemExit):
        start(Recorder(), ModelCheckpoint("saved"), Signaller("on_before_backward", 2), **flags)
    start(resumed, ModelCheckpoint("saved"), **flags)
    assert (resumed.trained, resumed.validated) == ([], [2])


def test_a_job_that_stopped_early_stays_stopped_until_its_patience_is_changed():
    def steps(patience):
        stopper = EarlyStopping("score", patience=patience)
        return start(flat(), ModelCheckpoint("saved", save_last=True), stopper, max_epochs=9).global_step

    assert [steps(1), steps(1), steps(1), steps(3), steps(3)] == [8, 8, 8, 16, 16]


def test_a_programs_own_stop_outlasts_a_signal_but_not_its_own_end():
    def stopper():
        return callback(on_before_backward=lambda self, trainer, *_: setattr(trainer, "should_stop", True))

    with pytest.raises(SystemExit):
        start(Recorder(), ModelCheckpoint("signalled"), stopper(), Signaller("on_before_backward", 1))
    assert start(Recorder(), ModelCheckpoint("signalled")).global_step == 1
    start(Recorder(), ModelCheckpoint("ended", save_last=True), stopper())
    assert start(Recorder(), ModelCheckpoint("ended", save_last=True)).global_step == 4


def test_a_signal_does_not_wait_for_the_replay():
    loaded = []

    class Samples(torch.utils.data.IterableDataset):
        signal_at = None

        def __iter__(self):
            for index in range(50):
                loaded.append(index)
                if index == self.signal_at:
                    signal.raise_signal(signal.SIGTERM)
                yield torch.full((3,), index / 64), torch.ones(1)

    def go(steps, signal_at=None):
        data, model = Samples(), Recorder()
        data.signal_at, loaded[:] = signal_at, []
        start(model, ModelCheckpoint("saved", save_last=True), loader=DataLoader(data), max_steps=steps)
        return model

    go(40)
    with pytest.raises(SystemExit, match="143"):
        go(42, signal_at=5)
    assert len(loaded) < 9
    assert go(42).trained == [(40, 40), (41, 41)]


def test_starting_a_finished_job_again_changes_no_file_name():
    def files():
        savers = [ModelCheckpoint("saved", monitor="val_loss", save_top_k=3), *SAVERS["every"]()]
        savers[1].filename = "each-{step}"
        start(Recorder(), *savers, max_steps=8)
        return sorted(os.listdir("saved"))

    assert files() == files()


@pytest.mark.parametrize("save_last", [True, "link"])
def test_a_finished_job_trains_nothing_although_its_best_checkpoint_is_older(save_last):
    def steps_trained():
        model = with_hooks(Recorder, validation_step=lambda self, batch: self.log("score", 1.0))()
        start(model, ModelCheckpoint("saved", monitor="score", save_last=save_last), max_epochs=3)
        return len(model.trained)

    assert [steps_trained(), steps_trained()] == [12, 0]


def test_a_job_that_died_without_saving_keeps_its_one_link():
    def die(self, trainer, *_):
        if trainer.global_step == 6:
            raise MemoryError

    with pytest.raises(MemoryError):
        start(Recorder(), ModelCheckpoint("saved", save_last="link"), callback(on_before_backward=die), max_epochs=3)
    start(Recorder(), ModelCheckpoint("saved", save_last="link"), max_epochs=3)
    assert sorted(os.listdir("saved")) == ["epoch=2-step=12.ckpt", "last.ckpt"]
    assert torch.load("saved/last.ckpt")["global_step"] == 12


def test_without_save_last_a_finished_job_is_not_trained_again():
    with pytest.raises(SystemExit):
        start(Recorder(), ModelCheckpoint("saved"), Signaller("on_before_backward", 1), max_epochs=2)
    finishing, again = Recorder(), Recorder()
    for model in (finishing, again):
        start(model, ModelCheckpoint("saved"), max_epochs=2)
    assert (len(finishing.trained), again.trained) == (7, [])


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGUSR2", "SIGHUP", "SIGXCPU"])
def test_a_schedulers_warning_saves_unless_the_program_handles_it(name):
    number, heard = getattr(signal, name), []
    earlier = signal.signal(number, signal.SIG_DFL)
    try:
        both = [Signaller("on_train_batch_start", 2, name), Signaller("on_before_backward", 2, "SIGTERM")]
        with pytest.raises(SystemExit, match=str(128 + number)):
            start(Recorder(), ModelCheckpoint("saved"), *both)
        assert torch.load("saved/last.ckpt")["global_step"] == 2
        signal.signal(number, lambda *_: heard.append(name))
        assert start(Recorder(), ModelCheckpoint("other"), Signaller("on_train_start", 1, name)).global_step == 4
        assert heard == [name]
    finally:
        signal.signal(number, earlier)
