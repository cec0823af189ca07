"""A run that did not judge every check that it selected never passes."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.suite.commands import ENVIRONMENT, adapter_file, conformance, statuses
from tests.suite.test_run import UNPROFILED

# The command line, with one more pytest plugin in the controller and in each worker.
WITH_PLUGIN = """
import sys, pytest
from conformance.cli import main

if __name__ == "__main__":
    start = pytest.main
    pytest.main = lambda arguments, **options: start([*arguments, "-p", "trouble"], **options)
    sys.exit(main())
"""
CHOSEN = "transfer/point.train or transfer/point.val or transfer/point.test"
AT_THE_SECOND = "def {hook}({parameter}):\n    if 'point.val' in {parameter}.nodeid:\n        {action}"


def run_with(plugin, *arguments):
    Path("trouble.py").write_text(f"import os, pytest\n{plugin}")
    Path("start.py").write_text(WITH_PLUGIN)
    reports = ["--json", "report.json", "--html", "page.html", "--junitxml", "junit.xml"]
    environment = ENVIRONMENT | {"PYTHONPATH": f"{ENVIRONMENT['PYTHONPATH']}:{Path.cwd()}"}
    command = [sys.executable, "start.py", "run", "-k", CHOSEN, *reports, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def before_the_second(action):
    return AT_THE_SECOND.format(hook="pytest_runtest_protocol", parameter="item", action=action)


@pytest.mark.parametrize(
    ("plugin", "workers", "cause"),
    [
        (before_the_second("raise KeyError('lost')"), "0", "KeyError: 'lost'"),
        (before_the_second("pytest.exit('enough', returncode=0)"), "0", "enough"),
        (AT_THE_SECOND.format(hook="pytest_runtest_setup", parameter="item", action="pytest.skip()"), "0", "no result"),
        (before_the_second("raise KeyError('lost')"), "1", "KeyError: 'lost'"),
        (before_the_second("os._exit(0)"), "1", "could not be carried out"),
    ],
    ids=["internal error", "exit", "skipped", "internal error in a worker", "dead worker"],
)
def test_trouble_in_pytest_fails_the_run_in_every_report(plugin, workers, cause):
    run = run_with(plugin, "-n", workers)
    assert run.returncode == 2
    assert statuses()["transfer/point.train"] == "pass"
    assert cause in " ".join(run.stdout.split())
    assert "PASSED" not in run.stdout + Path("page.html").read_text(encoding="utf-8")
    assert ElementTree.parse("junit.xml").find("testsuite").get("errors") == "1"


@pytest.mark.parametrize(
    "plugin",
    ["def pytest_generate_tests():\n    raise OSError('no tests')", "raise OSError('no tests')"],
    ids=["collection error", "broken plugin"],
)
def test_trouble_before_the_first_check_names_its_cause(plugin):
    run = run_with(plugin)
    assert (run.returncode, run.stdout) == (2, "")
    assert "OSError: no tests" in run.stderr


def test_x_does_not_pass_by_listing_the_failure_that_stopped_it():
    target = adapter_file(UNPROFILED.format(keys=["on_fit_start", "on_fit_end"]))
    listing = ["--known-failures", "known.toml", "--update-known-failures", "--json", "report.json"]
    run = conformance("run", "--trainer", target, "-k", "profiling/module.on_fit_", "-x", *listing)
    assert run.returncode == 2
    assert json.loads(Path("report.json").read_text())["unfinished"].startswith("1 of the 2 selected checks")


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_hook_whose_name_is_not_ascii_is_selected_and_judged(workers):
    Path("hooks.toml").write_text('[[hook]]\nname = "on_größe"\ndoc = "x"\nowners = ["module"]', encoding="utf-8")
    run = conformance("run", "--spec", "hooks.toml", "-k", "custom.on_größe", "-n", workers, "--json", "report.json")
    assert run.returncode == 0
    assert statuses() == {"effects/custom.on_größe": "pass", "order/custom.on_größe": "pass"}
