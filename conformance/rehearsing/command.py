"""`hook-conformance rehearse`: its options, its temporary folders and its files."""

import argparse
import os
import shlex
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import filter as matching
from pathlib import Path
from typing import Any

from conformance.rehearsing.catalogue import CHECKS
from conformance.rehearsing.isolation.disk import Disk, Protection, remove
from conformance.rehearsing.isolation.keeper import CannotStart
from conformance.rehearsing.output import make_report, summary
from conformance.rehearsing.rehearsal import Rehearsal
from conformance.rehearsing.stage import OWN_FOLDER, Job, RunStarter
from conformance.report.files import UsageError, check_writable, render_json, write_text
from conformance.report.junit import render_junit
from conformance.report.known_failures import KnownFailures
from conformance.report.page import render_page
from conformance.results import Report
from conformance.watching.launching import ProgramLaunch, add_program_arguments, launch_of

EPILOG = (
    "{dir} stands for an empty folder of the job's own. Exit status: 0 no must check failed; 1 some did; 2 wrong "
    "usage, or a job that failed by itself."
)
DEFAULT_UPDATES = 1000
_DEFAULT_TIMEOUT = 600.0
_LONGEST_FOLDER = 60
"""The path of a socket is limited to about 100 bytes."""
_INTERRUPTED = 130


def add_arguments(parser: argparse.ArgumentParser, seconds: Callable[[str], float]) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGS...]"
    parser.add_argument("--resume", default="", metavar="ARGS", help="what a restart adds to the command, as one word")
    limit = f"end a run after N optimizer steps at the latest (default: {DEFAULT_UPDATES})"
    parser.add_argument("--updates", type=int, default=DEFAULT_UPDATES, metavar="N", help=limit)
    timeout = f"give up on a job that neither trains nor saves for this long (default: {_DEFAULT_TIMEOUT:g})"
    parser.add_argument("--timeout", type=seconds, default=_DEFAULT_TIMEOUT, metavar="SECONDS", help=timeout)
    parser.add_argument("--network", action="store_true", help="let the job use the network; trackers stay off")
    parser.add_argument("--unprotected", action="store_true", help="let the job change your files outside {dir}")
    for name, what in (("json", "JSON"), ("html", "one HTML page"), ("junitxml", "JUnit XML")):
        parser.add_argument(f"--{name}", type=Path, metavar="FILE", help=f"write the report as {what}")
    parser.add_argument("--known-failures", type=Path, metavar="FILE", help="a TOML file of failures to expect")
    parser.add_argument("--strict", action="store_true", help="fail on should checks too")
    parser.add_argument(
        "--require", action="append", default=[], metavar="ID", help="fail if this check has nothing to observe"
    )
    add_program_arguments(parser)


def with_resume_joined(words: list[str]) -> list[str]:
    """Return a command line in which `--resume --auto` is one word, since argparse takes `--auto` for an option."""
    if words[:1] != ["rehearse"]:
        return words
    flags = ("--network", "--unprotected", "--strict")
    index = 1
    while index < len(words) - 1 and words[index].startswith("--") and words[index] != "--":
        if words[index] == "--resume":
            return [*words[:index], f"--resume={words[index + 1]}", *words[index + 2 :]]
        index += 1 if words[index] in flags or "=" in words[index] else 2
    return words


def run(options: argparse.Namespace) -> int:
    """Rehearse the job, write the reports, and return the exit status."""
    launch = launch_of(options, "rehearse")
    job = Job(launch.command, _split(options.resume))
    _refuse_wrong_usage(options, launch)
    required = _required(options.require)
    known = options.known_failures and KnownFailures(options.known_failures, CHECKS)
    was_interrupted = False
    with _ending_in_order(), _folders() as (workspace, shared):
        disk = _protected_disk(options, job, workspace, shared)
        rehearsal = Rehearsal(RunStarter(job, disk, shared), shared, options.updates, options.timeout)
        try:
            rehearsal.run()
        except KeyboardInterrupt:
            was_interrupted = True
            rehearsal.outcome.unfinished = "The rehearsal was interrupted."
        except CannotStart as error:
            raise UsageError(f"Cannot run {launch.command[0]}: {error}.") from None
        except OSError as error:
            raise UsageError(f"Cannot keep the job's files in {workspace.parent}: {error}. Set TMPDIR.") from None
    report = make_report(rehearsal.outcome, program=launch.title, own_folder=str(disk.own_folder), required=required)
    if known:
        report = known.apply(report)
    if not report.complete:  # The rehearsal may have ended before the failure that is listed.
        report = report.model_copy(update={"known_failure_problems": ()})
    try:
        _write(report, options)
    finally:
        print(summary(report, rehearsal.outcome, strict=options.strict), flush=True)
    return _INTERRUPTED if was_interrupted else report.exit_status(strict=options.strict)


def explanation(check_id: str) -> str | None:
    """Return the text for `explain`, if this is one of the checks of `rehearse`."""
    check = CHECKS.get(check_id)
    if check is None:
        return None
    title = f"{check_id} ({check.level}), a check of `rehearse`"
    return f"{title}\n{check.holds} It needs {check.needs}.\nHarm: {check.harm}\nFix: {check.fix}"


def _split(arguments: str) -> list[str]:
    try:
        return shlex.split(arguments)
    except ValueError as error:
        raise UsageError(f"Cannot read `--resume {arguments}`: {str(error).lower()}.") from None


def _required(patterns: list[str]) -> set[str]:
    for pattern in patterns:
        if not matching(CHECKS, pattern):
            raise UsageError(f"Cannot require {pattern}: `rehearse` has no such check. `list --rehearse` names them.")
    return {check_id for pattern in patterns for check_id in matching(CHECKS, pattern)}


def _refuse_wrong_usage(options: argparse.Namespace, launch: ProgramLaunch) -> None:
    if os.name != "posix":
        raise UsageError("`rehearse` needs Linux, or another Unix with `--unprotected`.")
    if options.updates < 1:
        raise UsageError(f"The limit on updates is {options.updates}. Use a whole number above 0.")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise UsageError("`rehearse` has to start the ranks itself. Use `hook-conformance rehearse torchrun ...`.")
    reports = [path for path in (options.json, options.html, options.junitxml) if path]
    named = [path.resolve() for path in (*reports, options.known_failures, launch.script) if path]
    if len(set(named)) < len(named):
        raise UsageError("Two arguments name the same file, and one would overwrite the other. Give each its own.")
    for path in reports:
        check_writable(path)


def _protected_disk(options: argparse.Namespace, job: Job, workspace: Path, shared: Path) -> Disk:
    """Return the best protection that this machine has, or say what to pass."""

    def disk_with(protection: Protection) -> Disk:
        return Disk(workspace, shared, protection, has_network=options.network)

    if options.unprotected:
        return disk_with(Protection.NONE)
    no_view = disk_with(Protection.VIEW).obstacle()
    if not no_view:
        return disk_with(Protection.VIEW)
    start = f"This machine gives the job no private view of the files ({no_view})"
    if no_fence := disk_with(Protection.FENCE).obstacle():
        raise UsageError(
            f"{start}, and cannot keep it from writing ({no_fence}). Nothing was run. Pass `{OWN_FOLDER}` as the "
            "job's output folder, and `--unprotected` to accept that it may change other files."
        )
    if not any(OWN_FOLDER in word for word in job.command):
        raise UsageError(
            f"{start}, so it may write only in a folder of its own. Nothing was run. Pass `{OWN_FOLDER}` as its "
            "output folder, or pass `--unprotected` to let it change your files."
        )
    return disk_with(Protection.FENCE)


@contextmanager
def _folders() -> Iterator[tuple[Path, Path]]:
    """Yield a folder for the job's files, and one that the job shares with the command."""
    with ExitStack() as stack:
        workspace = Path(tempfile.mkdtemp(prefix="rehearse-")).resolve()
        stack.callback(remove, workspace)
        parent = workspace if len(os.fsencode(workspace)) <= _LONGEST_FOLDER else "/tmp"
        shared = Path(tempfile.mkdtemp(prefix="shared-", dir=parent)).resolve()
        stack.callback(remove, shared)
        yield workspace, shared


@contextmanager
def _ending_in_order() -> Iterator[None]:
    """Make SIGTERM and SIGHUP end the rehearsal as Ctrl-C does. After the first, none disturbs the cleaning up."""
    before: dict[signal.Signals, Any] = {}

    def interrupt(*_: object) -> None:
        for number in before:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            with suppress(ValueError):  # Only the main thread may set a handler.
                before[number] = signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _write(report: Report, options: argparse.Namespace) -> None:
    """Write each report that was asked for, even if another cannot be written."""
    problems = []
    for path, render in ((options.json, render_json), (options.html, render_page), (options.junitxml, render_junit)):
        try:
            if path:
                write_text(path, render(report, strict=options.strict))
        except UsageError as error:
            problems.append(str(error))
    if problems:
        raise UsageError(" ".join(problems))
