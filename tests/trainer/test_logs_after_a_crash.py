"""However a job dies, its log ends up with each value once."""

import os
import resource
import signal
from contextlib import suppress
from pathlib import Path

import fsspec
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from reference_trainer.callbacks import LearningRateMonitor, ModelCheckpoint
from reference_trainer.loggers import CSVLogger, TensorBoardLogger
from tests.programs import Regression, trainer, with_hooks
from tests.trainer.children import exit_status
from tests.trainer.helpers import Sized, callback
from tests.trainer.logs import board_points, points_in, read_table, table_rows

pytestmark = pytest.mark.filterwarnings("ignore:.*finds no checkpoint")
KINDS = pytest.mark.parametrize(("kind", "read"), [(CSVLogger, table_rows), (TensorBoardLogger, board_points)])


class Talkative(Regression):
    def on_train_start(self):
        self.logger.log_metrics({"started": 1.0}, 0)

    def training_step(self, batch):
        self.log("loss", loss := self.loss(batch), on_epoch=True)
        if isinstance(self.logger, TensorBoardLogger):
            self.logger.experiment.add_scalars("parts", {"half": loss.item() / 2}, self.global_step)
        return loss

    def validation_step(self, batch):
        self.log("val", self.loss(batch), on_step=True)

    def on_train_end(self):
        self.logger.log_metrics({"ended": 1.0}, self.global_step)


def job(folder, kind, dies_at=None, *, extra=(), ckpt_path="last", saving=None, model=None, **flags):
    def die(self, trainer, *_):
        if trainer.global_step == dies_at:
            raise MemoryError

    callbacks = [LearningRateMonitor(), callback(on_before_backward=die), *extra]
    callbacks.append(ModelCheckpoint(**{"dirpath": f"{folder}/saved", "save_last": True, **(saving or {})}))
    flags = {"max_epochs": 3, "log_every_n_steps": 1, **flags}
    fitted = trainer(callbacks=callbacks, enable_checkpointing=True, logger=kind(folder, "", "log"), **flags)
    with suppress(MemoryError):
        fitted.fit(Talkative() if model is None else model, Sized(4), Sized(6), ckpt_path=ckpt_path)
    return fitted


@KINDS
@pytest.mark.parametrize("saving", [{}, {"every_n_train_steps": 3}], ids=str)
@pytest.mark.parametrize("deaths", [[2], [7], [2, 6, 6, 11]], ids=str)
def test_the_log_is_that_of_an_uninterrupted_job(kind, read, deaths, saving):
    job("whole", kind, saving=saving)
    for step in [*deaths, None, None]:
        job("restarted", kind, step, saving=saving)
    assert read("restarted/log") == read("whole/log") != []


@KINDS
def test_so_it_is_in_a_bucket(kind, read, tmp_path):
    job("whole", kind)
    for step in (2, 7, None):
        job(f"memory://{tmp_path.name}", kind, step)
    fsspec.filesystem("memory").get(f"/{tmp_path.name}/log", "fetched/log", recursive=True)
    assert read("fetched/log") == read("whole/log")


def test_rows_that_are_taken_back_are_kept():
    job("job", CSVLogger, 7)
    before = table_rows("job/log")
    job("job", CSVLogger)
    (kept,) = Path("job/log/taken_back").iterdir()
    lost = [row for row in before if int(row["step"]) >= 4 and "val_step" not in row]
    assert lost
    assert read_table(kept)[: len(lost)] == lost


def test_tensorboard_is_told_to_purge_no_more_than_was_taken_back():
    job("whole", TensorBoardLogger)
    for step in (7, None):
        job("job", TensorBoardLogger, step)
    read = [EventAccumulator(f"{folder}/log").Reload() for folder in ("whole", "job")]
    for tag in ("loss_step", "val_step", "loss_epoch"):
        assert sorted(event.step for event in read[1].Scalars(tag)) == [event.step for event in read[0].Scalars(tag)]
    assert b"\x3a\x02\x08\x01" in b"".join(path.read_bytes() for path in Path("job/log").glob("*tfevents*"))  # START.
    taken_back = [point for path in Path("job/log/taken_back").iterdir() for point in points_in(path)]
    assert [step for tag, step, _ in taken_back if tag == "loss_step"] == [4, 5, 6]


@KINDS
def test_a_finished_job_keeps_what_was_logged_after_it(kind, read):
    job("job", kind).test(Talkative(), Sized(1), verbose=False)
    before = read("job/log")
    job("job", kind)
    assert read("job/log") == before


@KINDS
def test_another_runs_log_is_only_added_to(kind, read):
    job("first", kind, 7)
    job("other", kind, log_every_n_steps=2)
    before = read("other/log")
    job("other", kind, ckpt_path="first/saved/last.ckpt")
    after = read("other/log")
    assert all(row in after for row in before)
    assert not Path("other/log/taken_back").exists()


def test_a_second_run_from_the_start_adds_to_a_finished_ones_rows():
    job("job", CSVLogger, ckpt_path=None)
    once = table_rows("job/log")
    job("job", CSVLogger, ckpt_path=None)
    assert table_rows("job/log") == once * 2


def test_a_table_that_a_spreadsheet_has_saved_in_between():
    job("whole", CSVLogger)
    job("job", CSVLogger, 7)
    table = Path("job/log/metrics.csv")
    table.write_text(table.read_text().replace(",", ";").replace(".", ","), encoding="utf-16")
    job("job", CSVLogger)
    assert table_rows("job/log") == table_rows("whole/log")


@pytest.mark.parametrize("saves_on_exception", [False, True])
def test_a_disk_that_fills_up_in_the_middle_of_a_row(saves_on_exception):
    def until_the_disk_is_full():
        def fill(self, trainer, *_):
            if trainer.global_step == 7:
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                room = os.path.getsize("job/log/metrics.csv") + 5
                resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))

        def clear(self, *_):
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))

        disk = callback(on_train_batch_end=fill, on_exception=clear if saves_on_exception else None)
        with pytest.raises(OSError, match="File too large"):
            job("job", CSVLogger, extra=[disk], saving={"save_on_exception": saves_on_exception})

    job("whole", CSVLogger)
    assert exit_status(until_the_disk_is_full) == 0
    job("job", CSVLogger)
    assert table_rows("job/log") == table_rows("whole/log")


@KINDS
def test_a_restart_leaves_the_rows_of_another_job_that_shares_the_log(kind, read):
    def fold(folder, number, dies_at=None):
        model = with_hooks(
            Talkative, on_train_start=None, loss=lambda self, batch: Regression.loss(self, batch) * number
        )()
        job(folder, kind, dies_at, saving={"dirpath": f"{folder}/{number}"}, model=model)

    for number in (1, 2):
        fold("whole", number)
    for number, dies_at in ((1, 7), (2, 6), (1, 10), (2, None), (1, None)):
        fold("restarted", number, dies_at)

    def losses(folder):
        return sorted(str(row) for row in read(folder) if "hp_metric" not in row)

    assert losses("restarted/log") == losses("whole/log")


def test_a_finished_job_that_is_extended_keeps_its_tests_rows_and_repeats_none():
    for folder, deaths in (("whole", []), ("restarted", [13])):
        job(folder, CSVLogger).test(Talkative(), Sized(1), verbose=False)
        for step in [*deaths, None]:
            job(folder, CSVLogger, step, max_epochs=4)
    assert table_rows("restarted/log") == table_rows("whole/log")
    assert any("test_loss" in row for row in table_rows("whole/log"))
