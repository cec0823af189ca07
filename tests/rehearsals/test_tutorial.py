"""The tutorial's script gives what the tutorial shows, before and after each of its changes."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.conftest import ROOT

EXAMPLES = ROOT / "docs/examples/tutorial"
PAGE = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")


def run(*words):
    """Return the exit status, and each failure's id with its first line."""
    Path("tutorial.pt").unlink(missing_ok=True)
    done = subprocess.run([sys.executable, "-m", "conformance", *words, "train.py"], capture_output=True, text=True)
    return done.returncode, re.findall(r"^FAIL .*\n.*", done.stdout, re.MULTILINE)


def apply(diff):
    lines = diff.splitlines(keepends=True)
    before, after = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
    script = Path("train.py")
    assert before in script.read_text()
    script.write_text(script.read_text().replace(before, after))


def test_each_step():
    shutil.copy(EXAMPLES / "train.py", "train.py")
    for_watch, *for_rehearse = re.findall(r"```diff\n(.*?)```", PAGE, re.DOTALL)
    for command, diffs in (("watch", [for_watch]), ("rehearse", for_rehearse)):
        status, failures = run(command)
        assert (status, len(failures)) == (1, 2)
        assert [failure for failure in failures if failure not in PAGE] == []
        for diff in diffs:
            apply(diff)
    assert Path("train.py").read_text().splitlines()[1:] == (EXAMPLES / "fixed.py").read_text().splitlines()[1:]
    assert run("watch", "--strict") == run("rehearse", "--strict") == (0, [])
