"""Judge one Lightning release, or compare releases and other trainers with their committed results."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from packaging.version import Version

from conformance.report.files import read_report
from conformance.report.terminal import WRAPPER_VARIABLE
from tests.releases import recorded
from tests.releases.install import import_path


def judge(release, folder, arguments, **process_options):
    target, environment = release, dict(os.environ)
    if release not in recorded.OTHER_TRAINERS:
        target, environment["PYTHONPATH"] = "pytorch-lightning", os.pathsep.join(map(str, import_path(release, folder)))
        environment[WRAPPER_VARIABLE] = f"tox -e release -- {release}"
    command = [sys.executable, "-m", "conformance", "run", "--trainer", target, "-n", "2", *arguments]
    return subprocess.run(command, env=environment, check=False, **process_options).returncode


def differences(committed, found):
    ids = {
        check for results in (committed, found) for name in ("error", "fail", "unsupported") for check in results[name]
    }
    changes = [(check, recorded.status(committed, check), recorded.status(found, check)) for check in sorted(ids)]
    changes += [(key, committed[key], found[key]) for key in ("version", "checks", "overrides", "bridges")]
    return [f"  {name}: was {old}, is {new}" for name, old, new in changes if old != new]


def _is_about(report, release):
    return release in recorded.OTHER_TRAINERS or Version(report.trainer.version) == Version(release)


def compare(release, folder, record, keyword=None):
    """Whether the release's results are the committed ones, with no `error`. `keyword` selects as `-k` does."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "report.json")
        selection = ["-k", keyword, "-n", "0"] if keyword else []
        judge(release, folder, ["--json", path, *selection], stdout=subprocess.DEVNULL)
        report = read_report(path) if path.exists() else None
    if report is None or report.unfinished or not _is_about(report, release):
        print(f"{release}: the suite did not get through this release", flush=True)
        return False
    found = recorded.updated(recorded.read(release), report) if keyword else recorded.condense(report)
    if record:
        recorded.write(release, found)
    known = release in (*recorded.releases(), *recorded.OTHER_TRAINERS)
    problems = differences(recorded.read(release), found) if known else ["  no committed results: add --record"]
    problems += [f"  {check}: {report.details[check].cause}" for check in found["error"]]
    tally = ", ".join(f"{count} {status}" for status, count in sorted(report.count().items()))
    print(f"{release}: {tally}; {'NOT ' * bool(problems)}as committed", *problems, sep="\n", flush=True)
    return not problems


def release_number(text):
    return text if text in recorded.OTHER_TRAINERS else str(Version(text))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.releases", description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(".tox/.releases"), help="where releases are installed")
    commands = parser.add_subparsers(dest="command", required=True)
    one = commands.add_parser("judge")
    one.add_argument("release", type=release_number)
    one.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to `python -m conformance run`")
    matrix = commands.add_parser("matrix")
    matrix.add_argument("releases", nargs="*", type=release_number)
    matrix.add_argument("--record", action="store_true", help="rewrite the committed results")
    matrix.add_argument("-k", metavar="EXPRESSION", help="judge only these checks, and keep the other results")
    arguments = parser.parse_args()

    folder = arguments.folder.resolve()
    if arguments.command == "judge":
        return judge(arguments.release, folder, arguments.arguments)
    releases = arguments.releases or recorded.releases()
    outcomes = [compare(release, folder, arguments.record, arguments.k) for release in releases]
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
