"""The suite's checks on several ranks, the benchmark and the example, with the module sharded."""

import json
import subprocess
import sys
from pathlib import Path

from tests.benchmarks import sharding
from tests.conftest import ROOT
from tests.suite.commands import ENVIRONMENT


def test_the_checks_on_ranks_pass_sharded():
    report = Path("report.json").absolute()
    arguments = [
        "run",
        "--trainer=tests.sharding.adapter:Sharded",
        "--strict",
        "-k=ranks or synced",
        f"--json={report}",
    ]
    done = subprocess.run([sys.executable, "-m", "conformance", *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    statuses = [result["status"] for result in json.loads(report.read_bytes())["results"]]
    assert set(statuses) == {"pass"}
    assert len(statuses) >= 40


def test_the_benchmark_reaches_the_loops_weights_and_takes_the_memory(capsys):
    sharding.main(["--rounds=2", "--steps=1", "--width=8", "--layers", *["2"] * (sys.platform == "linux")])
    printed = capsys.readouterr().out
    assert all(f"{name} over it" in printed for name in sharding.CONTENDERS)
    assert ("resumed: DDP" in printed) == (sys.platform == "linux")


def test_the_example_learns_and_is_watched_without_a_finding():
    command = [sys.executable, "-m", "conformance", "watch", "--strict", ROOT / "docs/examples/distributed/sharded.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=ENVIRONMENT)
    assert done.returncode == 0, done.stdout + done.stderr
    assert float(done.stdout.partition("Error of the saved model:")[2].split()[0]) < 0.3  # It starts above 4.
    assert "note" not in done.stdout.lower(), done.stdout  # The second rank's part of the last layer is empty.
