"""The command line: `python -m conformance` and `hook-conformance`."""

import argparse
import io
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from conformance.checks import all_checks
from conformance.cli import catalogue
from conformance.cli.explore import explore_trainer, read_known_failures
from conformance.cli.new_adapter import SHAPES, write_adapter
from conformance.cli.pytest_run import RunOptions, run_checks, run_measured
from conformance.contract import AdapterError
from conformance.execution.targets import SHIPPED, locate
from conformance.explore.explorer import DEFAULT_BUDGET
from conformance.rehearsing import command as rehearse_command
from conformance.report import terminal
from conformance.report.diff import compare
from conformance.report.files import UsageError, check_writable, read_document, render_json, report_of, write_text
from conformance.report.junit import render_junit
from conformance.report.known_failures import KnownFailures
from conformance.report.page import render_page
from conformance.report.reach import reach_lines
from conformance.results import Report
from conformance.watching import command as watch_command
from conformance.watching.recording import comparison
from conformance.watching.recording.format import from_document, is_record
from spec import REGISTRY, FileError, Registry, load_registry
from spec.profiling import command as profile_command

_INTERRUPTED = 130


def _workers(text: str) -> str:
    if text not in ("auto", "logical") and not (text.isdecimal() and int(text) <= 256):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 256, or auto")
    return text


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86_400:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0 and up to 86400")
    return seconds


def _tolerance(text: str) -> float:
    try:
        tolerance = float(text)
    except ValueError:
        tolerance = math.nan
    if not 0 <= tolerance < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to below 1, such as 1e-5")
    return tolerance


def _count(text: str) -> int:
    if not (text.isdecimal() and len(text) <= 20):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 on, of up to 20 digits")
    return int(text)


def _add_judging_options(command: argparse.ArgumentParser, workers: str) -> None:
    """Add the options that `run` and `explore` share."""
    targets = f"{', '.join(SHIPPED)}, an entry point, package.module:Class or file.py:Class (default: reference)"
    command.add_argument("--trainer", default="reference", metavar="TARGET", help=targets)
    for name, what in (("json", "JSON"), ("html", "one HTML page"), ("junitxml", "JUnit XML")):
        command.add_argument(f"--{name}", type=Path, metavar="FILE", help=f"write the report as {what}")
    command.add_argument("--known-failures", type=Path, metavar="FILE", help="a TOML file of failures to expect")
    command.add_argument("--update-known-failures", action="store_true", help="make that file list what fails now")
    command.add_argument("--strict", action="store_true", help="fail on should checks too")
    command.add_argument(
        "--timeout", type=_seconds, default=30.0, metavar="SECONDS", help="for one scenario (default: 30)"
    )
    command.add_argument("-k", default="", metavar="EXPRESSION", help="only the checks whose ids match, as in pytest")
    command.add_argument(
        "-n", type=_workers, default=workers, metavar="WORKERS", help="worker processes, as in pytest-xdist"
    )
    command.add_argument("-x", action="store_true", help="stop at the first check that fails the run")
    command.add_argument("-v", action="count", default=0, help="print each check's result")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hook-conformance", description="Judge a trainer against the hook contract.")
    commands = parser.add_subparsers(
        required=True, metavar="{run,explore,watch,rehearse,profile,diff,list,explain,new-adapter}"
    )

    epilog = "Exit status: 0 no must check failed; 1 some did; 2 wrong usage, a broken adapter or an unfinished run."
    run = commands.add_parser("run", help="judge a trainer", epilog=epilog)
    run.set_defaults(command=_run)
    _add_judging_options(run, workers="0")
    coverage = "list the functions that no scenario reached (default: in the package that the adapter calls)"
    run.add_argument("--coverage", nargs="?", const="", metavar="PACKAGE", help=coverage)
    explore = commands.add_parser("explore", help="judge a trainer on generated scenarios", epilog=epilog)
    explore.set_defaults(command=_explore)
    _add_judging_options(explore, workers="2")
    explore.add_argument("--seed", type=_count, default=0, help="the same seed gives the same report (default: 0)")
    budget = f"how many scenarios to generate (default: {DEFAULT_BUDGET})"
    explore.add_argument("--budget", type=_count, default=DEFAULT_BUDGET, metavar="SCENARIOS", help=budget)

    # With abbreviations, a program's own `--r` would be taken for the start of `--record` or `--require`.
    watch = commands.add_parser(
        "watch", help="judge and profile your own program", epilog=watch_command.EPILOG, allow_abbrev=False
    )
    watch.set_defaults(command=watch_command.run)
    watch_command.add_arguments(watch, _seconds)
    rehearse = commands.add_parser(
        "rehearse", help="kill, restart and repeat your own job", epilog=rehearse_command.EPILOG, allow_abbrev=False
    )
    rehearse.set_defaults(command=rehearse_command.run)
    rehearse_command.add_arguments(rehearse, _seconds)
    profile = commands.add_parser("profile", help=profile_command.DESCRIPTION)
    profile.set_defaults(command=_profile)
    profile_command.add_arguments(profile)

    diff = commands.add_parser(
        "diff",
        help="show what changes between two JSON reports, or where two records of `watch --record` part",
        epilog="Exit status: 0 no regression, or the runs agree; 1 a regression, or they part; 2 wrong usage.",
    )
    diff.set_defaults(command=_diff)
    diff.add_argument("old", type=Path, metavar="OLD.json")
    diff.add_argument("new", type=Path, metavar="NEW.json")
    tolerance = "for records: the relative difference up to which numbers agree (default: none, so every bit counts)"
    diff.add_argument("--tolerance", type=_tolerance, metavar="X", help=tolerance)

    listing = commands.add_parser("list", help="print every check's id, level and reason")
    listing.set_defaults(command=_list)
    instead = listing.add_mutually_exclusive_group()
    for name in ("watch", "rehearse"):
        instead.add_argument(f"--{name}", action="store_true", help=f"list the checks of `{name}` instead")
    explain = commands.add_parser("explain", help="describe one check")
    explain.set_defaults(command=_explain)
    explain.add_argument("id", metavar="ID")
    for command in (run, explore, listing, explain):
        command.add_argument("--spec", type=Path, metavar="FILE", help="a TOML or JSON file of your own hooks")

    new_adapter = commands.add_parser("new-adapter", help="write NAME_adapter.py, an adapter to start from")
    new_adapter.set_defaults(command=_new_adapter)
    new_adapter.add_argument("name", metavar="NAME")
    shape = "callbacks, for a trainer that takes a model, a loss and callbacks (default); loop, for any other"
    new_adapter.add_argument("--shape", choices=SHAPES, default=SHAPES[0], help=shape)
    return parser


def _registry(arguments: argparse.Namespace) -> Registry:
    return load_registry(arguments.spec) if arguments.spec else REGISTRY


def _refuse_wrong_usage(arguments: argparse.Namespace) -> None:
    """Raise now for a wrong target or file, so that no run is lost to it."""
    locate(arguments.trainer)
    updating = arguments.update_known_failures
    if updating and not arguments.known_failures:
        raise UsageError("--update-known-failures needs the file to write. Add --known-failures FILE.")
    reports = [path for path in (arguments.json, arguments.html, arguments.junitxml) if path]
    named = [path.resolve() for path in (*reports, arguments.known_failures, arguments.spec) if path]
    if len(set(named)) < len(named):
        raise UsageError("Two options name the same file, and one would overwrite the other. Give each its own.")
    for path in (*reports, *[arguments.known_failures] * updating):
        check_writable(path)


def _run(arguments: argparse.Namespace) -> int:
    _refuse_wrong_usage(arguments)
    updating = arguments.update_known_failures
    custom_hooks = _registry(arguments).custom_hooks()
    check_ids = all_checks(custom_hooks)
    known = arguments.known_failures and KnownFailures(arguments.known_failures, check_ids, updating=updating)

    options = RunOptions(
        target=arguments.trainer,
        timeout=arguments.timeout,
        strict=arguments.strict,
        excused=known.excused() if known else frozenset(),
        keyword=arguments.k,
        workers=arguments.n,
        exit_first=arguments.x,
        custom_hooks=custom_hooks,
    )
    progress = terminal.Progress(verbose=bool(arguments.v))
    if arguments.coverage is None:
        report, interrupted = run_checks(options, progress)
    else:
        report, interrupted = run_measured(options, arguments.coverage, progress)
    return _conclude(report, known, arguments, "run", interrupted=interrupted)


def _explore(arguments: argparse.Namespace) -> int:
    _refuse_wrong_usage(arguments)
    report, interrupted = explore_trainer(arguments, _registry(arguments))
    known = read_known_failures(arguments, [result.id for result in report.results])
    return _conclude(report, known, arguments, "explore", interrupted=interrupted)


def _conclude(
    report: Report, known: KnownFailures | None, arguments: argparse.Namespace, command: str, *, interrupted: bool
) -> int:
    """Apply the known failures, write the reports, print the summary, and return the exit status."""
    unwritten: list[str] = []
    if known:
        if arguments.update_known_failures:
            with _noting_failure(unwritten):
                known.update(report)
        report = known.apply(report)
    for path, render in (
        (arguments.json, render_json),
        (arguments.html, render_page),
        (arguments.junitxml, render_junit),
    ):
        if path:
            with _noting_failure(unwritten):
                write_text(path, render(report, strict=arguments.strict))
    if report.coverage:
        print(*reach_lines(report.coverage), sep="\n")
    print(
        terminal.summary(
            report,
            arguments.trainer,
            strict=arguments.strict,
            spec_file=arguments.spec,
            verbose=bool(arguments.v),
            command=command,
        )
    )
    if unwritten:
        raise UsageError(" ".join(unwritten))
    return _INTERRUPTED if interrupted else report.exit_status(strict=arguments.strict)


@contextmanager
def _noting_failure(failures: list[str]) -> Iterator[None]:
    """Note a file that cannot be written, so that it does not cost the run its other files or its summary."""
    try:
        yield
    except (UsageError, FileError) as error:
        failures.append(str(error))


def _profile(arguments: argparse.Namespace) -> int:
    try:
        return profile_command.run(arguments)
    except (OSError, ValueError) as error:
        raise UsageError(str(error)) from None


def _diff(arguments: argparse.Namespace) -> int:
    old = read_document(arguments.old)
    new = read_document(arguments.new)
    if is_record(old) or is_record(new):
        records = from_document(old, arguments.old), from_document(new, arguments.new)
        text, has_failed = comparison.compare(*records, arguments.tolerance or None)
    elif arguments.tolerance is not None:
        raise UsageError(f"--tolerance is for records from `watch --record`, and {arguments.old} is not one.")
    else:
        text, has_failed = compare(report_of(old, arguments.old), report_of(new, arguments.new))
    print(text)
    return int(has_failed)


def _list(arguments: argparse.Namespace) -> int:
    if arguments.watch:
        print(catalogue.watch_listing())
    elif arguments.rehearse:
        print(catalogue.rehearse_listing())
    else:
        print(catalogue.listing(_registry(arguments)))
    return 0


def _explain(arguments: argparse.Namespace) -> int:
    of_a_program = watch_command.explanation(arguments.id) or rehearse_command.explanation(arguments.id)
    print(of_a_program or catalogue.explanation(arguments.id, _registry(arguments)))
    return 0


def _new_adapter(arguments: argparse.Namespace) -> int:
    target = write_adapter(arguments.name, arguments.shape)
    print(f"Wrote {target.partition(':')[0]}. Run it as it is, then put your trainer in place of the stand-in:")
    print(f"  {terminal.run_command()} --trainer {target}")
    return 0


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A trainer's message may not fit the console's encoding.
    arguments = _parser().parse_args(rehearse_command.with_resume_joined(sys.argv[1:] if argv is None else argv))
    try:
        status: int = arguments.command(arguments)
        sys.stdout.flush()
    except (UsageError, AdapterError, FileError) as error:
        print(f"error: {terminal.plain(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # As in `list | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
