"""A SLURM job that is stopped and started again, from SLURM's variables. `tests/slurm` has the real scheduler."""

import csv
import os
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from reference_trainer.callbacks import EarlyStopping, ModelCheckpoint
from reference_trainer.loggers import CSVLogger
from reference_trainer.plugins import AsyncCheckpointIO, LightningEnvironment, SLURMEnvironment
from reference_trainer.trainer.requeueing.program import program_of
from tests.programs import Regression, loader, trainer, weights

WARNING = signal.SIGUSR1


class Killed(BaseException):
    """Ends a start of the job without a save, as the loss of its node would."""


class Scheduler:
    """Starts a function as SLURM would start a batch script."""

    def __init__(self, folder):
        self.folder = folder
        self.batches = 0
        """How many training batches the latest start has had."""
        self.stop_at = None
        self.stop_with = WARNING
        self.scontrol("exit 0")
        self.squeue("COMPLETING N/A")

    def squeue(self, answer):
        file = self.folder / "squeue"
        file.write_text(f"#!/bin/sh\necho {answer}\n")
        file.chmod(0o755)

    def scontrol(self, ending):
        file = self.folder / "scontrol"
        file.write_text(f'#!/bin/sh\necho "$@" >> "{self.folder}/requests"\n{ending}\n')
        file.chmod(0o755)

    @property
    def requests(self):
        file = self.folder / "requests"
        return file.read_text().splitlines() if file.exists() else []

    def start(self, program, restarts=0, stop_at=None, stop_with=WARNING, job=7, argv=("train.py",), **variables):
        """Return the program's result, or its exit status."""
        self.batches, self.stop_at, self.stop_with = 0, stop_at, stop_with
        variables |= {"SLURM_JOB_ID": job, "SLURM_SUBMIT_DIR": os.getcwd(), "ENVIRONMENT": "BATCH"}
        variables |= {"SLURM_RESTART_COUNT": restarts, "PATH": f"{self.folder}{os.pathsep}{os.environ['PATH']}"}
        handlers = {number: signal.getsignal(number) for number in (WARNING, signal.SIGHUP, signal.SIGTERM)}
        at_exit = []
        with pytest.MonkeyPatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, str(value))
            patch.setattr(sys, "argv", list(argv))
            patch.delattr(sys, "last_value", raising=False)
            patch.setattr("reference_trainer.trainer.requeueing.program.atexit", Exits(at_exit.append))
            patch.setattr("reference_trainer.trainer.logger_setup._JOB_FOLDERS", set())
            try:
                result = program()
            except SystemExit as stop:
                result = stop.code
            except Killed:
                return "killed"
            finally:
                program_of.cache_clear()
                for number, handler in handlers.items():
                    signal.signal(number, handler)
            for function in at_exit:
                function()
        return result

    def tick(self, place):
        if place == "batch":
            self.batches += 1
            place = self.batches
        if place == self.stop_at and self.stop_with is Killed:
            raise Killed
        if place == self.stop_at:
            signal.raise_signal(self.stop_with)


class Exits:
    def __init__(self, register):
        self.register = register


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(Model, "scheduler", Scheduler(tmp_path_factory.mktemp("bin")))
    return Model.scheduler


class Model(Regression):
    scheduler = None

    def __init__(self, rate=0.05):
        super().__init__(dropout=0.3)
        self.rate = rate

    def setup(self, stage):
        self.scheduler.tick(f"setup {stage}")

    def training_step(self, batch, batch_idx):
        self.scheduler.tick("batch")
        self.log("loss", loss := self.loss(batch), on_epoch=True)
        return loss

    def test_step(self, batch, batch_idx):
        self.scheduler.tick(f"test {batch_idx}")
        self.log("test_loss", self.loss(batch), on_step=True)

    def on_train_end(self):
        torch.rand(1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.rate, momentum=0.9)


def logged(**flags):
    return trainer(**{"logger": CSVLogger("."), "log_every_n_steps": 1, "max_epochs": 2, **flags})


def one_fit(ckpt_path=None, **flags):
    model = Model()
    logged(**flags).fit(model, loader(shuffle=True), loader(2), ckpt_path=ckpt_path)
    return weights(model)


def with_checkpoints(ckpt_path=None, **options):
    return one_fit(ckpt_path, enable_checkpointing=True, callbacks=ModelCheckpoint(**options))


def stages():
    """Fits that end in each way, with tests between, on one loader with a generator of its own."""
    model = Model()
    data = DataLoader(loader().dataset, batch_size=2, shuffle=True, generator=torch.Generator().manual_seed(1))
    first = logged(max_steps=6, max_epochs=None, enable_checkpointing=True)
    first.fit(model, data, loader(2))
    results = [first.current_epoch, first.global_step, {name: float(x) for name, x in first.callback_metrics.items()}]
    results += [Path(first.checkpoint_callback.best_model_path).name, first.test(model, loader(3), verbose=False)]
    model.scheduler.tick("between")
    second = logged(max_epochs=9, callbacks=EarlyStopping("val_loss", min_delta=99, patience=1))
    second.fit(model, data, loader(2))
    third = logged(max_epochs=1)
    third.fit(model, data)
    third.max_epochs = 2
    third.fit(model, data)
    return [*results, second.current_epoch, third.global_step, weights(model)]


def outputs():
    """Return the rows of each table, and the names of the checkpoints."""
    tables = {str(path): path.read_text().splitlines() for path in Path().glob("**/metrics.csv")}
    rows = {
        path: [{name: cell for name, cell in row.items() if cell} for row in csv.DictReader(lines)]
        for path, lines in tables.items()
    }
    return rows, sorted(str(path) for pattern in ("*.ckpt", "*.finished") for path in Path().rglob(pattern))


def uninterrupted(slurm, program):
    """Run it outside SLURM, in a folder of its own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(slurm.folder)
        slurm.batches, slurm.stop_at = 0, None
        return program(), outputs()


@pytest.mark.parametrize(
    "program",
    [
        one_fit,
        with_checkpoints,
        partial(with_checkpoints, dirpath="kept", monitor="val_loss", save_top_k=2, save_last=True),
        partial(with_checkpoints, "last", dirpath="kept"),
        lambda: one_fit(plugins=AsyncCheckpointIO(), accumulate_grad_batches=2),
    ],
    ids=["no checkpoints", "default folder", "ranked", "from last", "in the background"],
)
def test_a_job_that_is_requeued_twice_ends_as_an_uninterrupted_one(slurm, program):
    expected = uninterrupted(slurm, program)
    assert slurm.start(program, stop_at=3) == 138
    assert slurm.start(program, 1, stop_at=3) == 138
    assert (slurm.start(program, 2), outputs()) == expected
    assert (slurm.batches, slurm.requests) == (2, ["requeue 7"] * 2)


@pytest.mark.parametrize(
    ("stop_at", "left"), [(2, 20), (6, 16), ("setup test", 16), ("test 1", 16), ("between", 16), (9, 13), (20, 2)]
)
def test_a_script_of_several_calls_trains_no_batch_twice(slurm, stop_at, left):
    expected = uninterrupted(slurm, stages)
    assert slurm.start(stages, stop_at=stop_at) == 138
    assert (slurm.start(stages, 1), outputs()) == expected
    assert (slurm.batches, slurm.requests) == (left, ["requeue 7"])


@pytest.mark.parametrize(
    ("state", "requests"),
    [("COMPLETING 2030-01-02T03:04:05", []), ("RUNNING N/A", []), ("RUNNING 2030-01-02T03:04:05", ["requeue 7"])],
    ids=["requeued by SLURM", "sent by hand", "in a grace time"],
)
def test_sigterm_saves_and_requeues_only_a_job_that_slurm_would_lose(slurm, state, requests):
    slurm.squeue(state)
    expected = uninterrupted(slurm, one_fit)
    assert slurm.start(one_fit, stop_at=5, stop_with=signal.SIGTERM) == 143
    assert (slurm.start(one_fit, 1), outputs()) == expected
    assert (slurm.batches, slurm.requests) == (3, requests)


@pytest.mark.parametrize(("program", "left"), [(with_checkpoints, 4), (one_fit, 6)])
def test_a_job_that_is_killed_goes_on_from_its_latest_file(slurm, program, left):
    expected = uninterrupted(slurm, program)
    assert slurm.start(program, stop_at=2) == 138
    assert slurm.start(program, 1, stop_at=5, stop_with=Killed) == "killed"
    assert (slurm.start(program, 2), outputs()) == expected
    assert slurm.batches == left


def test_a_job_that_is_killed_before_any_save_logs_each_row_once(slurm):
    expected = uninterrupted(slurm, one_fit)
    assert slurm.start(one_fit, stop_at=3, stop_with=Killed) == "killed"
    assert (slurm.start(one_fit, 1), outputs()) == expected


def test_the_job_prefers_its_own_file_to_the_one_that_it_began_with(slurm):
    begun = trainer()
    begun.fit(Model(), loader())
    begun.save_checkpoint(start := slurm.folder / "start.pt")
    expected = uninterrupted(slurm, program := partial(one_fit, start))
    assert slurm.start(program, stop_at=1) == 138
    assert (slurm.start(program, 1), outputs()) == expected
    assert slurm.batches == 3


@pytest.mark.parametrize("other", [{"job": 8}, {"job": 8, "restarts": 1}, {"restarts": 1, "SLURM_CLUSTER_NAME": "b"}])
def test_another_job_in_the_folder_starts_afresh(slurm, other):
    program = partial(with_checkpoints, dirpath="shared", save_last=True)
    expected = uninterrupted(slurm, program)[0]
    assert slurm.start(program, stop_at=5) == 138
    assert (slurm.start(program, **other), slurm.batches) == (expected, 8)
    assert (slurm.start(program, 1), slurm.batches) == (expected, 3)


@pytest.mark.parametrize("commands", [(["a.py"], ["b.py"]), (["a.py"], ["a.py"])])
def test_the_programs_of_one_batch_script_keep_their_files_apart(slurm, commands):
    def program(seed):
        model = Model()
        trainer(max_epochs=2).fit(model, loader(seed=seed))
        return weights(model)

    first, second = partial(program, 1), partial(program, 2)
    expected = [uninterrupted(slurm, each)[0] for each in (first, second)]
    slurm.start(first, argv=commands[0])
    assert slurm.start(second, stop_at=5, argv=commands[1]) == 138
    assert [slurm.start(first, 1, argv=commands[0]), slurm.start(second, 1, argv=commands[1])] == expected
    assert slurm.batches == 3


def test_a_script_that_skips_its_finished_folds_resumes_the_right_one(slurm):
    def folds():
        for fold in range(2):
            if not (result := Path(f"{fold}.txt")).exists():
                trainer(default_root_dir=f"fold{fold}").fit(model := Model(), loader(seed=fold))
                result.write_text(repr(weights(model)))
        return Path("1.txt").read_text()

    expected = uninterrupted(slurm, folds)[0]
    assert slurm.start(folds, stop_at=7) == 138
    assert (slurm.start(folds, 1), slurm.batches) == (expected, 1)


def test_a_command_line_and_a_folder_that_are_made_up_at_each_start(slurm):
    expected = uninterrupted(slurm, one_fit)[0]
    assert slurm.start(partial(one_fit, default_root_dir="wise-owl"), stop_at=3, argv=["a.py", "--port=1"]) == 138
    assert slurm.start(partial(one_fit, default_root_dir="calm-elk"), 1, argv=["a.py", "--port=2"]) == expected
    assert slurm.batches == 5


def test_folders_that_are_named_after_the_time_or_the_next_version(slurm):
    def program(start):
        for seed in range(2):
            logger = CSVLogger(f"runs/2030-01-02/{start}")
            logger.log_metrics({"seed": seed})
            saver = ModelCheckpoint(f"{logger.log_dir}/best", monitor="val_loss", save_top_k=2)
            one_fit(logger=logger, enable_checkpointing=True, callbacks=saver)

    tables, files = uninterrupted(slurm, partial(program, "10-00-00"))[1]
    assert slurm.start(partial(program, "10-00-00"), stop_at=13) == 138
    slurm.start(partial(program, "11-30-00"), 1)
    assert (slurm.batches, outputs()[1]) == (3, files)
    assert outputs()[0].items() >= tables.items()


def test_another_experiment_after_the_requeue_starts_afresh_and_says_so(slurm):
    def program(rate):
        trainer().fit(Model(rate), loader())

    assert slurm.start(partial(program, 0.1), stop_at=3) == 138
    with pytest.warns(UserWarning, match=r"starts afresh.*slurm-7-.*\.ckpt"):
        slurm.start(partial(program, 0.2), 1)
    assert slurm.batches == 4


def test_the_jobs_own_file_may_hold_any_object(slurm, monkeypatch):
    monkeypatch.setattr(Model, "on_save_checkpoint", lambda self, checkpoint: checkpoint.update(any=Exits(None)))
    assert slurm.start(one_fit, stop_at=3) == 138
    slurm.start(one_fit, 1)
    assert slurm.batches == 5


def test_a_result_that_cannot_be_saved_does_not_fail_the_job(slurm, monkeypatch):
    monkeypatch.setattr(Model, "on_save_checkpoint", lambda self, checkpoint: checkpoint.update(any=lambda: None))
    with pytest.warns(UserWarning, match="would repeat this `fit`"):
        assert slurm.start(one_fit) == uninterrupted(slurm, one_fit)[0]


@pytest.mark.parametrize(("ending", "said"), [("echo Access denied >&2; exit 1", "Access denied"), (None, "scontrol")])
def test_a_failing_scontrol_loses_nothing_and_says_so(slurm, capfd, monkeypatch, ending, said):
    expected = uninterrupted(slurm, one_fit)[0]
    slurm.scontrol(ending)
    if ending is None:
        (slurm.folder / "scontrol").unlink()
        monkeypatch.setenv("PATH", str(slurm.folder))
    assert slurm.start(one_fit, stop_at=3) == 138
    (file,) = Path.cwd().glob("*.ckpt")
    output = capfd.readouterr().err
    assert str(file) in output
    assert said in output.partition("could not be requeued")[2].splitlines()[0]
    assert (slurm.start(partial(one_fit, file), job=8), slurm.batches) == (expected, 5)


def test_a_failed_save_is_not_followed_by_a_requeue(slurm, monkeypatch):
    monkeypatch.setattr(Model, "on_save_checkpoint", lambda self, checkpoint: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        slurm.start(one_fit, stop_at=3)
    assert slurm.requests == []


def test_a_job_that_gets_no_further_is_not_requeued_for_ever(slurm, capfd):
    for restarts in range(4):
        assert slurm.start(stages, restarts, stop_at="test 1") == 138
    assert len(slurm.requests) == 3
    assert "no further in 3 starts" in capfd.readouterr().err


def test_only_its_own_element_of_an_array_is_requeued(slurm):
    slurm.start(one_fit, stop_at=1, SLURM_ARRAY_JOB_ID=7, SLURM_ARRAY_TASK_ID=2)
    assert slurm.requests == ["requeue 7_2"]


@pytest.mark.parametrize(("sent", "requests"), [(signal.SIGHUP, ["requeue 7"]), (WARNING, [])])
def test_another_requeue_signal(slurm, sent, requests):
    program = partial(one_fit, plugins=SLURMEnvironment(requeue_signal=signal.SIGHUP))
    assert slurm.start(program, stop_at=3, stop_with=sent) == 128 + sent
    assert slurm.requests == requests


@pytest.mark.parametrize(
    ("plugin", "variables"),
    [(SLURMEnvironment(auto_requeue=False), {}), (LightningEnvironment(), {}), (None, {"SLURM_JOB_NAME": "bash"})],
)
def test_without_requeueing_the_signal_only_stops_the_run(slurm, plugin, variables):
    assert slurm.start(partial(one_fit, plugins=plugin, logger=False), stop_at=3, **variables) == 138
    assert (slurm.requests, os.listdir()) == ([], [])


def test_the_default_logger_is_named_after_the_job(slurm):
    def program():
        one_fit(logger=True)
        one_fit(logger=True)

    assert slurm.start(program, stop_at=11) == 138
    slurm.start(program, 1)
    assert sorted(os.listdir("lightning_logs")) == ["version_7", "version_7_2"]


def test_the_sigterm_of_the_requeue_does_not_cut_the_programs_cleaning_up_short(slurm):
    def program():
        try:
            one_fit()
        finally:
            assert callable(signal.getsignal(signal.SIGTERM))
            signal.raise_signal(signal.SIGTERM)
            assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL

    assert slurm.start(program, stop_at=1) == 138
