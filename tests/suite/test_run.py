"""`run`, as a user starts it."""

import json
import shlex
import signal
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from conformance.checks import all_checks
from conformance.cli import main
from tests.suite.commands import COMMAND, ENVIRONMENT, adapter_file, conformance, statuses

UNPROFILED = """
def trainer_arguments(self, kit, call):
    registry = reference_trainer.Trainer.__init__.__kwdefaults__["registry"]
    for key in {keys}:
        registry = registry.with_hook(key, profiled=False)
    return {{**super().trainer_arguments(kit, call), "registry": registry}}
"""
LOST_IN_TEST = """
def __init__(self):
    super().__init__()
    self.classes.trainer = type("Lost", (reference_trainer.Trainer,), {{"test": lambda *args, **kwargs: {action}}})
"""


def test_the_report_has_the_documented_shape_and_does_not_depend_on_workers():
    chosen = ["--trainer", "lightning", "-k", "state_dict or resume/ or fetch/nothing or logging/loader"]
    runs = [conformance("run", *chosen, "-n", workers, "--json", f"{workers}.json") for workers in ("0", "2")]
    assert [run.returncode for run in runs] == [1, 1]
    assert Path("0.json").read_text() == Path("2.json").read_text()

    report = json.loads(Path("0.json").read_text())
    assert (report["format"], report["spec"], report["complete"]) == (1, "1.0", False)
    assert report["trainer"] == {"name": "pytorch-lightning", "version": "2.6.6"}
    assert [result["id"] for result in report["results"]] == sorted(statuses("0.json"))
    assert {tuple(result) for result in report["results"]} == {("id", "level", "status", "message")}
    failure = next(result for result in report["results"] if result["id"] == "profiling/callback.state_dict")
    assert failure["status"] == statuses("0.json")["profiling/callback.load_state_dict"] == "fail"
    assert failure["message"].startswith("Expected a profiler row for callback.state_dict")
    assert "Seen: no such row. Scenario checkpoint: fit(" in failure["message"]
    assert runs[0].stdout.index("\nMUST ") < runs[0].stdout.index("unsupported   error")
    assert "Rerun one: python -m conformance run --trainer lightning -v -k " in runs[0].stdout


def test_the_command_shown_under_tox_reruns_the_failure_in_the_same_environment():
    target = adapter_file(UNPROFILED.format(keys=["setup"]), name="my adapter.py")
    chosen = ["--trainer", target, "-k", "profiling/module.setup or transfer/default.predict"]
    first = conformance("run", *chosen, env=ENVIRONMENT | {"TOX_ENV_NAME": "conformance"})
    command = shlex.split(first.stdout.partition("Rerun one: ")[2].splitlines()[0])
    again = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT | {"PATH": ""})
    assert (command[:3], again.returncode) == (COMMAND, 1)
    assert again.stdout.startswith("fail        profiling/module.setup")


def test_a_should_failure_fails_only_a_strict_run():
    chosen = [
        "run",
        "--trainer",
        adapter_file(UNPROFILED.format(keys=["precision.backward"])),
        "-k",
        "profiling/precision.backward",
    ]
    lenient, strict = conformance(*chosen, "-v"), conformance(*chosen, "--strict", "--junitxml", "junit.xml")
    assert (lenient.returncode, strict.returncode) == (0, 1)
    assert lenient.stdout.startswith("fail        profiling/precision.backward  Expected")
    assert ElementTree.parse("junit.xml").find("testsuite/testcase/failure") is not None


def test_known_failures_from_first_write_to_unexpected_pass():
    chosen = ["-k", "profiling/module.on_fit_", "--json", "report.json", "--known-failures", "known.toml"]
    broken = ["run", "--trainer", adapter_file(UNPROFILED.format(keys=["on_fit_start"])), *chosen]
    assert conformance(*broken, "--update-known-failures").returncode == 0
    assert conformance(*broken, "-x").returncode == 0
    assert statuses() == {"profiling/module.on_fit_end": "pass", "profiling/module.on_fit_start": "known"}
    mended = conformance("run", *chosen)
    assert mended.returncode == 1
    assert "known.toml, entry 1 (profiling/module.on_fit_start): unexpected pass" in mended.stdout


def test_x_stops_at_the_first_failure():
    target = adapter_file(UNPROFILED.format(keys=["on_fit_start", "on_fit_end"]))
    assert (
        conformance(
            "run", "--trainer", target, "-k", "profiling/module.on_fit_", "-x", "--json", "report.json"
        ).returncode
        == 1
    )
    assert statuses() == {"profiling/module.on_fit_start": "fail"}


@pytest.mark.parametrize(
    ("action", "workers", "seen"),
    [("time.sleep(600)", "0", "still running after 3 s"), ("os._exit(7)", "2", "exit code 7")],
    ids=["hangs", "dies"],
)
def test_a_lost_trainer_fails_only_the_checks_that_need_it(action, workers, seen):
    target = adapter_file(LOST_IN_TEST.format(action=action))
    chosen = "identity.test_sized or identity.predict_sized or core.test_sized"
    run = conformance(
        "run", "--trainer", target, "-k", chosen, "--timeout", "3", "-n", workers, "--json", "report.json"
    )
    assert run.returncode == 1
    assert statuses() == {
        "fetch/identity.predict_sized": "pass",
        "fetch/identity.test_sized": "fail",
        "order/core.test_sized": "fail",
    }
    assert seen in Path("report.json").read_text()


def test_an_interrupted_run_writes_what_it_has():
    process = subprocess.Popen(
        [*COMMAND, "run", "-v", "--json", "report.json", "--junitxml", "junit.xml"],
        env=ENVIRONMENT,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits it as ignored.
    )
    assert process.stdout.readline().startswith("pass")
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=120)[0].splitlines()[-1].startswith("UNFINISHED (")
    assert ElementTree.parse("junit.xml").find("testsuite").get("errors") == "1"
    assert process.returncode == 130
    assert json.loads(Path("report.json").read_text())["complete"] is False
    assert 0 < len(statuses()) < len(all_checks())


def test_a_users_pytest_settings_change_nothing():
    Path("conftest.py").write_text("raise RuntimeError('this is not for the suite')")
    Path("pytest.ini").write_text("[pytest]\naddopts = --no-such-option")
    run = conformance("run", "-k", "transfer/reshaped", env={**ENVIRONMENT, "PYTEST_ADDOPTS": "-k nothing"})
    assert run.stdout.endswith("PASSED (1 of 1 checks judged; not all checks ran): 1 passed, 0 failed\n")


def test_a_broken_run_is_an_error_that_no_list_excuses():
    target = adapter_file("def run(self, scenario, kit):\n    return {}['oops']")
    Path("known.toml").write_text('[[failure]]\nid = "transfer/*"\nreason = "hoping"')
    run = conformance(
        "run", "--trainer", target, "-k", "transfer/reshaped", "--json", "report.json", "--known-failures", "known.toml"
    )
    assert (run.returncode, statuses()) == (2, {"transfer/reshaped": "error"})
    assert "KeyError: 'oops'" in run.stdout
    assert "adapter.py:6" in run.stdout
    assert "Traceback" not in run.stdout + run.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--trainer", "needs_a_package.py:Mine"], "needs the module 'no_such_trainer', which is not installed"),
        (["--trainer", "no_such_package.adapters:Mine"], "needs the module 'no_such_package'"),
        (["-k", "no_check_has_this_id"], "matches no check"),
        (["-k", "and and", "-n", "2"], "could not be used"),
    ],
)
def test_a_run_that_cannot_start_says_why_briefly(arguments, message):
    Path("needs_a_package.py").write_text("import no_such_trainer")
    run = conformance("run", *arguments)
    assert run.returncode == 2
    assert message in run.stderr
    assert len((run.stdout + run.stderr).splitlines()) <= 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--trainer", "lightnin"], "Did you mean 'lightning'?"),
        (["run", "--trainer", "missing.py:Mine"], "There is no file missing.py"),
        (["run", "--json", "."], "it is a folder"),
        (["run", "--json", "same", "--known-failures", "same"], "name the same file"),
        (["run", "--known-failures", "missing.toml"], "Cannot read missing.toml"),
        (["run", "--update-known-failures"], "Add --known-failures FILE"),
        (["explain", "transfer/reshape"], "Did you mean transfer/reshaped"),
    ],
)
def test_wrong_usage_is_refused_before_anything_runs(arguments, message, capsys):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


def test_list_prints_each_check_with_its_level_and_one_sentence(capsys):
    assert main(["list"]) == 0
    rows = [line.split(maxsplit=2) for line in capsys.readouterr().out.splitlines()]
    assert [row[0] for row in rows] == sorted(all_checks())
    assert {row[1] for row in rows} == {"must", "should"}
    assert all(row[2].endswith(".") and ". " not in row[2] for row in rows)


def test_every_check_explains_itself_with_a_scenario(capsys):
    for check in all_checks().values():
        assert main(["explain", check.id]) == 0
        heading, reason, scenario = capsys.readouterr().out.splitlines()
        assert (heading, reason) == (f"{check.id} ({check.level})", check.reason)
        assert "(" in scenario
