"""Runs the command line, in this process or in one of its own."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from conformance.results import Detail, Report, Result, TrainerName
from tests.conftest import ROOT

COMMAND = [sys.executable, "-m", "conformance"]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "TOX_ENV_NAME"} | {"PYTHONPATH": str(ROOT)}


def conformance(*arguments, **options):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, **{"env": ENVIRONMENT, **options})


def statuses(path="report.json"):
    return {result["id"]: result["status"] for result in json.loads(Path(path).read_text())["results"]}


def adapter_file(body, name="adapter.py"):
    """A file with a `Mine` class that extends the reference adapter by `body`. Returns its target."""
    header = "import os, time\nimport reference_trainer\nfrom conformance.adapters.reference import ReferenceAdapter\n"
    Path(name).write_text(f"{header}class Mine(ReferenceAdapter):\n{textwrap.indent(textwrap.dedent(body), '    ')}")
    return f"{name}:Mine"


def report_of(by_id, *, version="1", complete=True, should=(), message="what went wrong"):
    results = [
        Result(id=id, level="should" if id in should else "must", status=status, message=message * (status != "pass"))
        for id, status in sorted(by_id.items())
    ]
    details = {each.id: Detail(cause="the cause") for each in results if each.status in ("fail", "error")}
    trainer = TrainerName(name="trainer", version=version)
    return Report(spec="1.0", trainer=trainer, complete=complete, results=results, details=details)
