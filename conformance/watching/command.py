"""`hook-conformance watch`: runs a program in a process of its own, so that it gets a report however it ends."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from conformance.report.files import UsageError
from conformance.watching.catalogue import CHECKS
from conformance.watching.output import Files, summary
from conformance.watching.records import gather, merge, read_records
from conformance.watching.startup import imports
from spec.profiling.sampler import STALL_SECONDS

EPILOG = "Exit status: the program's, if it failed; else 0 no must check failed, 1 some did, 2 wrong usage or a fault."
_PASSED_ON = [
    getattr(signal, f"SIG{name}") for name in ("INT", "TERM", "HUP", "USR1", "USR2") if hasattr(signal, f"SIG{name}")
]


def add_arguments(parser: argparse.ArgumentParser, seconds: Any) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGS...]"
    for name, what in (("json", "JSON"), ("html", "one HTML page, with the profile"), ("junitxml", "JUnit XML")):
        parser.add_argument(f"--{name}", type=Path, metavar="FILE", help=f"write the report as {what}")
    parser.add_argument("--profile", type=Path, metavar="FILE", help="write the profile as JSON")
    parser.add_argument("--known-failures", type=Path, metavar="FILE", help="a TOML file of failures to expect")
    parser.add_argument("--strict", action="store_true", help="fail on should checks too")
    stall = f"print the stack of a fetch or hook that has run for this long (default: {STALL_SECONDS:g})"
    parser.add_argument("--stall", type=seconds, default=STALL_SECONDS, metavar="SECONDS", help=stall)
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="a Python file, or a launcher")


def run(options: argparse.Namespace) -> int:
    command, script = _command(options)
    files = Files(options.json, options.html, options.junitxml, options.profile, options.known_failures)
    files.prepare(script)
    with TemporaryDirectory(prefix="watch-", ignore_cleanup_errors=True) as folder, _Signals() as signals:
        path = os.pathsep.join(filter(None, (str(Path(imports.__file__).parent), os.environ.get("PYTHONPATH"))))
        settings = {"PYTHONPATH": path, imports.FOLDER_VARIABLE: folder, imports.STALL_VARIABLE: str(options.stall)}
        signals.program = subprocess.Popen(command, env=os.environ | settings, close_fds=False)
        status = signals.program.wait()
        records = gather(read_records(Path(folder)), 0, succeeded=not status)
        failure = f"The program exited with status {status}." if status > 0 else None
        if status < 0:
            failure, status = f"The program was ended by signal {-status} ({signal.strsignal(-status)}).", 128 - status
        if records is None:
            return status
        outcome, unwritten = files.write(merge(records, failure), strict=options.strict)
        print(f"\n{summary(outcome, strict=options.strict)}")
    for problem in unwritten:
        print(f"error: {problem}", file=sys.stderr)
    return status or (2 if unwritten else outcome.report.exit_status(strict=options.strict))


def explanation(id: str) -> str | None:
    """For `explain`, if this is one of the checks that only `watch` has."""
    check = CHECKS.get(id)
    if check is None:
        return None
    title = f"{id} ({check.level}), a check of `watch`"
    return f"{title}\n{check.holds} It needs {check.needs}.\nHarm: {check.harm}\nFix: {check.fix}"


def _command(options: argparse.Namespace) -> tuple[list[str], Path | None]:
    if options.module:
        name = options.module[0].partition(".")[0]
        if not (name.isidentifier() and (find_spec(name) or Path(name).exists() or Path(f"{name}.py").exists())):
            raise UsageError(f"There is no module named {options.module[0]!r}.")
        return [sys.executable, "-m", *options.module, *options.script], None
    words = options.script[options.script[:1] == ["--"] :]
    if not words:
        raise UsageError("Name the program to watch: `watch train.py` or `watch -m package.train`.")
    if os.path.exists(words[0]):
        return [sys.executable, "--", *words], Path(words[0])
    if launcher := shutil.which(words[0]):
        return [launcher, *words[1:]], None
    raise UsageError(f"Cannot run {words[0]}: there is no such file or command.")


class _Signals:
    """Passes signals on to the program, so that each reaches it once.

    Ctrl-C and most schedulers signal a whole group, which has the program in it already. An idle process in the same
    group tells the two cases apart: it dies only if the signal was not for this process alone.
    """

    program: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "_Signals":
        self._witness = self._new_witness()
        self._before = {}
        for number in _PASSED_ON:
            with suppress(ValueError):  # Only the main thread may set a handler.
                if signal.getsignal(number) is not signal.SIG_IGN:
                    self._before[number] = signal.signal(number, self._pass_on)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)
        self._witness.communicate()

    @staticmethod
    def _new_witness() -> subprocess.Popen[bytes]:
        idle = [sys.executable, "-I", "-S", "-c", "import os; os.read(0, 1)"]
        return subprocess.Popen(idle, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)

    def _pass_on(self, number: int, _: object) -> None:
        try:
            self._witness.wait(0.25)
            self._witness.communicate()
            self._witness = self._new_witness()
        except subprocess.TimeoutExpired:
            if self.program is not None:
                self.program.send_signal(number)
