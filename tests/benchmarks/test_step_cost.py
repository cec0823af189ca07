"""The benchmark runs and reports. Nothing here depends on how long anything takes."""

import re

import pytest

from tests.benchmarks import step_cost
from tests.benchmarks.contenders import CONTENDERS, bare_loop

TINY = ["--rounds", "2", "--steps", "4"]


def test_there_is_a_ratio_for_each_work_and_contender(capsys):
    step_cost.main(TINY)
    rows = capsys.readouterr().out.splitlines()[-len(step_cost.WORK) :]
    for work, row in zip(step_cost.WORK, rows, strict=True):
        assert row.startswith(work.title)
        left_out = 2 if work.defaults else work.logs or work.entry_point != "fit"  # Ignite has no counterpart.
        assert len(re.findall(r"[\d.]+ \([\d.]+-[\d.]+\)", row)) == len(CONTENDERS) - left_out


def test_a_contender_that_skips_a_step_is_caught(monkeypatch):
    monkeypatch.setitem(CONTENDERS, "reference", lambda batches, work: bare_loop(batches[1:], work))
    with pytest.raises(SystemExit, match="reference with a whole fit did not reach"):
        step_cost.main(TINY)
