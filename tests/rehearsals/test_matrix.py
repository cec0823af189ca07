"""`rehearse` on each trainer, on two ranks and on each format. A case takes about a minute: `tox -e rehearsals`."""

import pytest

from tests.rehearse.helpers import JOBS, rehearse

TWO_RANKS = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
RESUMED = {"resume/restart", "resume/weights", "resume/data", "resume/progress"}


def judged(*words, musts):
    found = rehearse(*words)
    assert found.ids("fail", "must") == {f"resume/{name}" for name in musts.split()}, found.printed
    assert found.ids("pass") | found.ids("fail") >= RESUMED, found.printed
    return found


@pytest.mark.parametrize(
    ("job", "musts"),
    [
        ("pytorch_lightning unseeded accumulates", ""),
        ("pytorch_lightning two_ranks", ""),
        ("pytorch_lightning inside_epochs double", "data weights"),
        ("pytorch_lightning epoch_sampler workers", "data"),
        ("pytorch_lightning reloads plateau", "data schedule"),
        ("pytorch_lightning stateful inside_epochs", "data progress"),
        ("pytorch_lightning saves_at_epoch_start", "progress"),
        ("pytorch_lightning steps=27", "progress"),
        ("pytorch_lightning prunes", "hidden_state"),
        ("pytorch_lightning saves_in_batch logs sized", "data progress"),
        ("pytorch_lightning sized estimates inside_epochs", "data progress"),
        ("reference_trainer inside_epochs workers unseeded", ""),
        ("reference_trainer in_background", ""),
        ("reference_trainer reloads plateau monitors", ""),
        ("transformers accumulates workers", ""),
        ("transformers experts", "weights"),
        ("accelerate accumulates unseeded", ""),
        ("accelerate loses_scheduler", "schedule"),
        ("ignite workers", ""),
        ("ignite inside_epochs", "data"),
    ],
)
def test_a_trainer(job, musts):
    trainer, *has = job.split()
    judged(JOBS / "trainers.py", trainer, "{dir}", *has, musts=musts)


@pytest.mark.parametrize("trainer", ["pytorch_lightning", "reference_trainer", "transformers", "accelerate", "ignite"])
def test_each_experiment_finds_its_mistake(trainer):
    found = rehearse(JOBS / "trainers.py", trainer, "{dir}", "mistakes")

    of_the_model = {"model/evaluation_repeats", "model/samples_apart"}
    assert found.ids("fail", "must") == {"resume/weights", "resume/hidden_state", "repeat/labels"} | of_the_model
    assert "averages[0]" in found.message("resume/weights")
    assert "PYTHONHASHSEED" in found.message("repeat/same_run")


SIDE_WORK = ["sized", "twice_an_epoch", "logs", "validates_often"]


def test_lightning_loses_a_validation_logged_values_and_its_place_after_a_second_kill():
    found = judged(JOBS / "trainers.py", "pytorch_lightning", "{dir}", *SIDE_WORK, musts="data")

    assert "Killed a second time" in found.message("resume/data")
    assert "due right after that save" in found.message("resume/evaluations")
    assert "logs `error_step` at step 0" in found.message("resume/logs")
    assert "logs `loss_epoch` as" in found.message("resume/logs")


def test_the_reference_trainer_loses_none_of_that():
    found = rehearse("--strict", JOBS / "trainers.py", "reference_trainer", "{dir}", *SIDE_WORK)

    assert found.status == 0, found.printed
    assert found.ids("pass") >= {"resume/evaluations", "resume/logs"}


def test_a_writers_step_starts_again():
    found = judged(JOBS / "trainers.py", "ignite", "{dir}", "logs", musts="")

    assert "logs `loss` at step 0" in found.message("resume/logs")


def test_lightning_misses_its_monitor_after_a_restart():
    found = rehearse(JOBS / "trainers.py", "pytorch_lightning", "{dir}", "saves_at_epoch_start", "stops_early")

    assert "resume/restart" in found.ids("fail"), found.printed
    assert "score" in found.message("resume/restart")


@pytest.mark.parametrize(("trainer", "loses_the_rest"), [("pytorch_lightning", True), ("reference_trainer", False)])
def test_a_job_that_ended_inside_an_epoch_is_given_more_steps(trainer, loses_the_rest):
    found = rehearse("--resume", "steps=24", JOBS / "trainers.py", trainer, "{dir}", "steps=15", "saves_at_end")

    assert ("Its epoch had 3 batches to go" in found.message("resume/data")) is loses_the_rest, found.printed
    assert bool(found.ids("fail", "must")) is loses_the_rest, found.printed


@pytest.mark.parametrize(("has", "musts"), [("", ""), ("loses_optimizer", "optimizer")])
def test_a_sharded_model(has, musts):
    judged(*TWO_RANKS, JOBS / "sharded.py", "{dir}", has, musts=musts)


@pytest.mark.parametrize(
    ("trainer", "has", "musts"), [("pytorch_lightning", "stops_early", ""), ("transformers", "stream", "data")]
)
def test_a_finished_job_trains_on(trainer, has, musts):
    found = judged(JOBS / "trainers.py", trainer, "{dir}", has, musts=musts)
    assert "resume/finished" in found.ids("fail")


@pytest.mark.parametrize(
    ("has", "musts"), [("handles_sigterm augmented", ""), ("loses_optimizer", "optimizer schedule")]
)
def test_two_ranks_with_workers(has, musts):
    options = ["--out", "{dir}", "--epochs", "2", "--every", "4", "--workers", "1", "--accumulate", "2"]
    judged(*TWO_RANKS, JOBS / "plain.py", *options, *has.split(), musts=musts)


@pytest.mark.parametrize("form", ["safetensors", "distributed", "pickle"])
def test_a_format(form):
    judged(JOBS / "formats.py", form, "{dir}", "loses_shadow", musts="weights")


@pytest.mark.parametrize(
    ("has", "failing"),
    [("never_loads", "resume/restart"), ("repeats_epoch", "resume/progress"), ("loses_best", "resume/best")],
)
def test_a_plain_mistake(has, failing):
    assert failing in rehearse(JOBS / "plain.py", "--out", "{dir}", "--epochs", "2", has).ids("fail", "must")


def test_a_job_that_never_saves():
    found = rehearse(JOBS / "formats.py", "none", "{dir}")
    assert (found.status, found.ids("unsupported") >= RESUMED) == (0, True)
    assert "never saves" in found.message("resume/weights")
