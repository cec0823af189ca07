"""The benchmark runs and reports. Nothing here depends on how long anything takes."""

import re

from tests.benchmarks import ddp


def test_there_is_a_ratio(capsys):
    ddp.main(["--rounds", "2", "--steps", "2", "--width", "4"])
    assert re.search(r"80 parameters.\n.*: [\d.]+ \([\d.]+-[\d.]+\)", capsys.readouterr().out)
