"""A drawn program does the same, alone and watched. `WATCH_SEEDS=50` in the environment draws more of them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from conformance.report.files import read_report
from spec.profiling.profile import Profile
from tests.conftest import ROOT
from tests.watch import habits
from tests.watch.helpers import with_status


def start(*words, seed):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *words, habits.__file__, str(seed)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def comparable(errors):
    """At exit, Triton counts the objects that it has leaked, and names a few of them by chance."""
    return re.sub(r"(?m)^ - leaked (function|type|instance) .*$", " - leaked", errors)


@pytest.mark.parametrize("seed", range(1, 1 + int(os.environ.get("WATCH_SEEDS", 2))))
def test_output_weights_status_and_live_objects_are_the_same(seed):
    alone = start(seed=seed)
    watched = start(
        "-m", "conformance", "watch", "--json=report.json", "--profile=profile.json", "--stall=600", seed=seed
    )
    output, errors = alone.communicate(timeout=600)
    watched_output, watched_errors = watched.communicate(timeout=600)
    programs = output.split("PROGRAM ")[1:]
    assert len(programs) == habits.PROGRAMS_IN_A_PROCESS, errors
    assert watched_output[: len(output)].split("PROGRAM ")[1:] == programs
    assert comparable(re.sub(r"\nhook-conformance: FAIL .*\n", "", watched_errors)) == comparable(errors)
    report = read_report(Path("report.json"))
    assert watched.returncode == (alone.returncode or report.exit_status(strict=False))
    assert with_status(report, "error") == {}
    assert "[Torch].backward" in {row.name for row in Profile.load("profile.json").rows()}
