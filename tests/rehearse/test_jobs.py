"""Whole rehearsals. Each starts its job about eight times, so one job has many mistakes at once."""

import hashlib
import subprocess
import sys

import pytest

from tests.rehearse.helpers import JOBS, environment, line_of, rehearse

pytestmark = pytest.mark.usefixtures("needs_view")
PLAIN = JOBS / "plain.py"


def contents(folder):
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.rglob("*") if path.is_file()}


def test_a_sound_job_passes_beside_its_finished_run_and_changes_no_file(tmp_path):
    out = tmp_path / "out"
    job = [PLAIN, "--epochs", "2", "handles_sigterm"]
    subprocess.run([sys.executable, *job], env=environment(), check=True)
    before = contents(out)

    found = rehearse("--strict", *job)

    assert found.status == 0, found.printed
    assert contents(out) == before
    assert "Hidden from the job" in found.printed
    judged = {"weights", "buffers", "optimizer", "schedule", "scaler", "data", "progress", "hidden_state", "sigterm"}
    assert found.ids("pass") >= {f"resume/{name}" for name in judged} | {"repeat/same_run", "model/samples_apart"}


def test_no_lost_state_hides_another():
    lost = [f"loses_{name}" for name in ("optimizer", "scheduler", "scaler", "average", "buffers", "calls")]
    found = rehearse(PLAIN, "--out", "{dir}", "--epochs", "2", *lost, "loses_random", "dropout_in_eval")

    names = ("weights", "buffers", "optimizer", "schedule", "scaler", "hidden_state")
    assert found.ids("fail", "must") == {f"resume/{name}" for name in names} | {"model/evaluation_repeats"}
    assert found.ids("fail", "should") == {"resume/random_state"}
    assert found.status == 1
    assert "average.body.0.weight" in found.message("resume/weights")
    assert line_of(PLAIN, "torch.save(state") in found.message("resume/weights")
    assert "`model.calls` (0, not 6)" in found.message("resume/hidden_state")
    assert line_of(PLAIN, "functional.dropout") in found.message("model/evaluation_repeats")


def test_an_unseeded_job_is_judged_all_the_same():
    mistakes = ["loses_position", "sorts_by_name", "refreezes", "stays_in_eval", "labels_from_set", "loses_calls"]
    found = rehearse(PLAIN, "--out", "{dir}", "--epochs", "3", "--every", "4", "unseeded", *mistakes)

    # A job that begins its epoch again repeats updates, and so trains for longer too.
    names = ("latest", "trainability", "modes", "data", "progress", "hidden_state")
    assert found.ids("fail", "must") == {f"resume/{name}" for name in names} | {"repeat/labels"}
    assert "torch.manual_seed" in found.message("repeat/same_run")
    assert "PYTHONHASHSEED" in found.message("repeat/same_run")
    assert "rank0-step8.pt, and not {dir}/rank0-step12.pt" in found.message("resume/latest")


def test_an_endless_job_is_cut_short_and_its_counter_is_read():
    found = rehearse(
        "--updates", "14", JOBS / "formats.py", "arrays", "{dir}", "endless", "repeats_step", "loses_shadow"
    )

    assert found.ids("fail", "must") == {"resume/weights", "resume/progress", "resume/data"}
    assert "`step` is 7, and not 8" in found.message("resume/progress")
    assert "cut short after 14 updates" in found.report.stopped


def test_saves_that_are_too_far_apart():
    found = rehearse("--updates", "5", "--require", "resume/weights", JOBS / "formats.py", "pickle", "{dir}")

    assert "too far apart for `--updates`" in found.message("resume/data")
    assert found.ids("fail") == {"resume/weights"}
    assert "repeat/same_run" in found.ids("pass")


def test_lightnings_stale_last_file_and_refrozen_backbone():
    found = rehearse(JOBS / "trainers.py", "pytorch_lightning", "{dir}", "finetunes", "monitors")

    assert found.ids("fail", "must") == {"resume/latest", "resume/trainability"}
    assert found.ids("fail", "should") == {"resume/random_state", "resume/sigterm"}
    assert "resume/evaluations" in found.ids("pass")


@pytest.mark.parametrize(
    "habits", ["shuffles_in_place steps_to_make_its_state", "draws_its_data validates_with_gradients"]
)
def test_habits_that_resemble_mistakes_cost_only_the_random_state(habits):
    found = rehearse(JOBS / "habits.py", "{dir}", *habits.split())

    assert found.ids("fail") == {"resume/random_state"}, found.printed
    assert found.ids("pass") >= {"resume/data", "resume/schedule", "resume/hidden_state"}
