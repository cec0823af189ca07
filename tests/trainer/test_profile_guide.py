"""The guide "Find what is slow" shows what its example does."""

import re
import runpy
from pathlib import Path

from tests.conftest import ROOT

EXAMPLE = ROOT / "docs" / "examples" / "profiling" / "starved.py"
GUIDE = ROOT / "docs" / "find-what-is-slow.md"


def test_the_example_gives_the_rows_and_files_that_the_guide_reads(capsys):
    ran, guide = runpy.run_path(str(EXAMPLE)), GUIDE.read_text(encoding="utf-8")
    shown = re.findall(r"^ *(\S+) +(\d+) +\S+s +\S+s +\S+%", guide, re.MULTILINE)
    assert len(shown) > 5
    assert set(shown) <= {(row.name, str(row.calls)) for row in ran["before"].rows()}
    inside = {row.name: row.calls for row in ran["after"].tree() if "dataloader_next" in "".join(row.path[:-1])}
    assert inside == {"read": 128, "decompress": 128}
    assert ran["before"].compare(ran["after"]) in capsys.readouterr().out
    assert {Path(name).is_file() for name in re.findall(r"profiles/\S+json", guide)} == {True}
