"""The profiler's core stands alone."""

import subprocess
import sys

from tests.suite.commands import ENVIRONMENT

PROGRAM = """
import itertools, sys
from spec.profiling.profile import Profile
from spec.profiling.recorder import Recorder

recorder = Recorder(itertools.count().__next__)
recorder.timed("[Module]Net.training_step", print)()
recorder.snapshot().save("profile.json")
assert Profile.load("profile.json").split()["forward"] == 1
assert not {"torch", "reference_trainer", "conformance"} & sys.modules.keys()
"""


def test_it_records_saves_and_loads_without_torch_or_the_trainer():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, env=ENVIRONMENT)
