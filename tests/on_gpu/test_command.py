"""`python -m tests.on_gpu` itself."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.on_gpu import machine, running
from tests.on_gpu.__main__ import main
from tests.on_gpu.parts import PARTS, Benchmark, Tests

PASSES = "def test_sound(record_property): record_property('Figure', 1.5)\n"
SKIPS = "import pytest\ndef test_absent(): pytest.skip('no such thing')\n"
HANGS = """
import signal, subprocess, sys, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
time.sleep(600)
"""


def command(*arguments, python=()):
    line = [sys.executable, *python, "-m", "tests.on_gpu", "--output", "out", *arguments]
    variables = {**os.environ, "PYTHONPATH": str(machine.ROOT), "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(line, env=variables, capture_output=True, text=True)


def summary():
    return Path("out/summary.md").read_text()


def outcomes():
    rows = [line.split(" | ") for line in summary().splitlines() if line.startswith("| ")][1:]
    return {name.removeprefix("| "): outcome for name, outcome, *_ in rows}


def pytest_part(name, source):
    (path := Path(f"test_{name}.py").resolve()).write_text(source)
    return Tests(name, "", selection=[str(path)])


def script_part(name, source, seconds=60):
    return Benchmark(name, "", seconds, command=["-c", source])


@pytest.fixture
def _card(monkeypatch):
    """For parts that use no device."""
    monkeypatch.setattr(machine, "describe", lambda device, seconds: "A card")
    monkeypatch.setattr(running, "GRACE", 1)


def test_a_short_selection_on_the_cpu():
    done = command("--device", "cpu", "stats", "overlap", "suite", "-k", "transfer/once.sized")
    assert done.returncode == 0, done.stdout + done.stderr
    ran = {"stats": "partly run", "overlap": "skipped", "suite": "partly run"}
    assert outcomes() == {part.name: ran.get(part.name, "not run") for part in PARTS}
    assert summary().startswith("# No card (--device cpu), torch 2.")
    assert f"0 of {len(PARTS)} parts passed" in summary()
    assert summary() in done.stdout


@pytest.mark.usefixtures("_card")
def test_a_part_that_fails_crashes_or_hangs_does_not_stop_the_others():
    parts = [
        pytest_part("fails", PASSES + "def test_wrong(): assert 1 == 2"),
        pytest_part("crashes", PASSES + "import os\ndef test_gone(): os._exit(0)"),
        pytest_part("empty", ""),
        script_part("hangs", HANGS, seconds=2),
        script_part("slow", "print('1.02 times as fast'); raise SystemExit(1)"),
        pytest_part("sound", PASSES),
    ]
    assert main(["--output", "out"], parts) == 1
    failed = dict.fromkeys(["fails", "crashes", "empty", "slow"], "failed")
    assert outcomes() == {**failed, "hangs": "timed out", "sound": "passed"}
    for text in ("# A card", "1 of 6 parts passed", "test_wrong: assert 1 == 2", "1.02 times as fast", "Figure: 1.5"):
        assert text in summary()
    started_by_it = int(Path("out/log.txt").read_text().partition("# hangs\n")[2].split()[0])
    assert not psutil.pid_exists(started_by_it) or psutil.Process(started_by_it).status() == psutil.STATUS_ZOMBIE


@pytest.mark.usefixtures("_card")
@pytest.mark.parametrize(("device", "status"), [("cuda", 1), ("cpu", 0)])
def test_a_skipped_part_is_never_counted_as_passed(device, status):
    parts = [pytest_part("all", SKIPS), pytest_part("some", SKIPS + PASSES)]
    assert main(["--output", "out", "--device", device], parts) == status
    assert outcomes() == {"all": "skipped", "some": "partly run"}
    assert "0 of 2 parts passed" in summary()
    assert "Skipped 1: no such thing" in summary()


@pytest.mark.usefixtures("_card")
def test_the_whole_command_has_a_limit():
    parts = [script_part("long", "import time; time.sleep(600)"), script_part("late", "")]
    assert main(["--output", "out", "--seconds", "2"], parts) == 1
    assert outcomes() == {"long": "timed out", "late": "not run"}


def test_without_a_card_nothing_runs():
    done = command()
    assert (done.returncode, Path("out").exists()) == (2, False)
    assert "finds no CUDA device. `--device cpu`" in done.stderr


def test_a_bare_python_is_told_of_all_that_it_lacks():
    done = command(python=["-S"])
    assert done.returncode == 2
    assert all(f"'{name}>=" in done.stderr for name in ("pydantic", "tomlkit", "torch"))


def test_a_dependency_that_is_too_old_is_named():
    (project := Path("pyproject.toml")).write_text('project.dependencies = ["pytest>=999", "psutil>=1"]')
    with pytest.raises(machine.Unfit, match=r"version: 'pytest>=999'\n"):
        machine.require_dependencies(project)


def test_the_parts_need_no_package_of_the_test_group():
    optional = ["hypothesis", "pytorch_lightning", "tensorboard", "torchdata", "torchmetrics", "transformers"]
    files = [each for part in PARTS for each in getattr(part, "selection", ()) if each.endswith(".py")]
    code = f"import sys, pytest; sys.modules.update(dict.fromkeys({optional})); sys.exit(pytest.main(sys.argv[1:]))"
    line = [sys.executable, "-c", code, "--collect-only", "-p", "no:cacheprovider", *files]
    done = subprocess.run(line, cwd=machine.ROOT, env=machine.environment("cpu"), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
