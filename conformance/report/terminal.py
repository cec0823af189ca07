"""Progress while the checks run, and a verdict that opens with the causes."""

import os
import re
import shlex
import sys
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from conformance.results import Cause, Report, Result, Status
from spec import Level

WRAPPER_VARIABLE = "_HOOK_CONFORMANCE_WRAPPER"  # Set to its own command by a program that starts the suite.
_WIDTH = 100
_LINES = 100
"""About how long a summary may be, unless it is verbose."""
_CAUSES_LISTED = 10
_CAUSES_WHOLE = 3
_IDS_NAMED = 3
_PROBLEMS_SHOWN = 5


def plain(text: str) -> str:
    """Return text from a trainer or a file without the control characters that could drive a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


class Progress:
    """One line for each check if verbose; otherwise a counter in a terminal, and a line for each tenth in a log."""

    def __init__(self, *, verbose: bool) -> None:
        self._verbose = verbose
        self._stream = sys.stdout
        self._done = 0

    def __call__(self, result: Result, done: int, total: int) -> None:
        self.show([result], done, total, "checks")

    def show(self, results: Sequence[Result], done: int, total: int, unit: str = "scenarios") -> None:
        """Print the new results if verbose, and otherwise how far the run has come."""
        before = self._done
        self._done = done
        if self._verbose:
            text = "".join(
                f"{result.status:<11} {result.id}{'  ' * bool(result.message)}{plain(result.message)}\n"
                for result in results
            )
        elif self._stream.isatty() and os.environ.get("TERM") != "dumb":
            text = f"\r{done}/{total} {unit}" + ("\r\033[K" if done == total else "")
        elif total >= 100 and done * 10 // total > before * 10 // total:
            text = f"{done}/{total} {unit}\n"
        else:
            text = ""
        print(text, end="", file=self._stream, flush=True)


def _wrapped(text: str, indent: str, lines: int | None = None) -> list[str]:
    """Return the text as indented lines, cut off after `lines` of them."""
    options: dict[str, Any] = {"initial_indent": indent, "subsequent_indent": indent, "placeholder": " ..."}
    return textwrap.wrap(
        plain(text), _WIDTH, max_lines=lines, break_long_words=False, break_on_hyphens=False, **options
    )


def _table(report: Report) -> Iterator[str]:
    """Yield the table of how many checks of each family have each status."""
    families: dict[str, Counter[Status]] = defaultdict(Counter)
    for result in report.results:
        families[result.family][result.status] += 1
    yield f"{'':<11}" + "".join(f"{status:>{len(status) + 3}}" for status in Status) + f"{'judged':>13}"
    for name, counts in (*families.items(), ("all", report.count())):
        judged = f"{counts.total() - counts[Status.UNSUPPORTED] - counts[Status.ERROR]}/{counts.total()}"
        cells = "".join(f"{counts[status] or '.':>{len(status) + 3}}" for status in Status)
        yield f"{name:<11}{cells}{judged:>13}"


def _label(cause: Cause) -> str:
    first = cause.results[0]
    return "ERROR" if first.status is Status.ERROR else first.level.upper()


def _whole(report: Report, cause: Cause, *, verbose: bool = False) -> list[str]:
    """Return all that the summary says of one cause: its sentence, its first message and its checks."""
    first = cause.results[0]
    detail = report.details.get(first.id)
    lines = _wrapped(f"{_label(cause)} {cause.sentence}", "")
    _, opening, scenario = first.message.rpartition("Scenario ")
    if detail and detail.traceback and opening:  # The sentence has the error.
        lines += _wrapped(opening + scenario, "    ")
    elif first.message != cause.sentence:
        lines += _wrapped(first.message, "    ")
    if verbose and detail and detail.traceback:
        lines += [f"    {plain(line)}" for line in detail.traceback.splitlines()]
    named = len(cause.results) if verbose and detail and detail.group else _IDS_NAMED
    more = f" and {len(cause.results) - named} more" * (len(cause.results) > named)
    return lines + _wrapped(", ".join(result.id for result in cause.results[:named]) + more, "    ")


def _brief(cause: Cause, lines: int) -> list[str]:
    """Name the cause's first check, and say as much of what differs as fits."""
    first = cause.results[0]
    more = f" and {len(cause.results) - 1} more" * (len(cause.results) > 1)
    text = plain(f"{_label(cause)} {first.id}{more}: {first.message.partition(' Scenario ')[0]}")
    options: dict[str, Any] = {"subsequent_indent": "    ", "placeholder": " ...", "break_on_hyphens": False}
    return textwrap.wrap(text, _WIDTH, max_lines=lines, break_long_words=False, **options)


def _causes(report: Report, causes: list[Cause], room: int) -> list[str]:
    """Fit the errors, the `must` causes and as many others as make ten into `room` lines, the first ones whole."""
    urgent = sum(_label(cause) != "SHOULD" for cause in causes)
    listed = causes[: max(urgent, _CAUSES_LISTED)]
    blocks = [_whole(report, cause) for cause in listed]
    for lines in (2, 1):
        for index in reversed(range(_CAUSES_WHOLE, len(blocks))):
            if sum(map(len, blocks)) > room:
                blocks[index] = _brief(listed[index], lines)
    is_shortened = blocks[-1] != _whole(report, listed[-1])
    while sum(map(len, blocks)) > room and len(blocks) > _CAUSES_LISTED:
        blocks.pop()
    shown = [line for block in blocks for line in block]
    left = Counter(_label(cause).lower() for cause in causes[len(blocks) :])
    if left:
        counts = " and ".join(f"{count} more `{label}`" for label, count in left.items())
        shown.append(f"... and {counts} causes. -v or --html shows them all.")
    elif is_shortened:
        shown.append("-v or --html shows each cause whole.")
    return shown


def run_command(command: str = "run") -> str:
    """Return how the user would type the command, given how they started this program."""
    if (wrapper := os.environ.get(WRAPPER_VARIABLE)) and command == "run":
        return wrapper
    if "TOX_ENV_NAME" in os.environ:
        # Not tox itself: without the user's `-x` options, it would remake the environment and lose the trainer.
        return f"{shlex.quote(sys.executable)} -m conformance {command}"
    if sys.argv[0].endswith("hook-conformance"):
        return f"hook-conformance {command}"
    return f"python -m conformance {command}"


def summary(
    report: Report,
    target: str,
    *,
    strict: bool,
    spec_file: Path | None = None,
    verbose: bool = False,
    command: str = "run",
) -> str:
    """Return the text that ends a run: the causes, how to rerun one, and the verdict."""
    causes = report.causes()
    found = f": {len(causes)} cause{'s' * (len(causes) > 1)} of failure" * bool(causes)
    lines = [f"{plain(str(report.trainer))}, against spec {report.spec}{found}"]
    ending = _ending(report, strict=strict)
    if causes:
        lines.append("")
        if verbose:
            lines += [line for cause in causes for line in _whole(report, cause, verbose=True)]
        else:
            lines += _causes(report, causes, room=_LINES - len(lines) - len(ending))
        chosen = ["--trainer", target, *(["--spec", str(spec_file)] if spec_file else [])]
        rerun = shlex.join([*chosen, "-v", "-k", causes[0].results[0].id])
        lines += [f"Rerun one: {run_command(command)} {rerun}", ""]
    return "\n".join([*lines, *ending])


def _ending(report: Report, *, strict: bool) -> list[str]:
    """Return the notes, the table and the verdict."""
    counts = report.count()
    lines = [line for note in report.adapter_notes() for line in _wrapped(note, "", 2)]
    lines += [*_table(report), *_wrapped(str(report.exploration or ""), ""), *_wrapped(report.unconfirmed(), "")]
    problems = report.known_failure_problems
    lines += [line for problem in problems[:_PROBLEMS_SHOWN] for line in _wrapped(problem, "")]
    if len(problems) > _PROBLEMS_SHOWN:
        lines += [f"... and {len(problems) - _PROBLEMS_SHOWN} more such entries. --update-known-failures mends them."]
    lines += _wrapped(report.unfinished or "", "", 5)
    if report.next_features:
        lines += ["", "These features would have the most further checks judged, if the trainer has them:"]
        lines += [f"    {plain(str(feature))}" for feature in report.next_features]
    must = sum(result.status is Status.FAIL and result.level is Level.MUST for result in report.results)
    tally = f"{counts[Status.PASS]} passed, {counts[Status.FAIL]} failed{f' ({must} must)' * bool(counts[Status.FAIL])}"
    others = (Status.KNOWN, Status.UNSUPPORTED, Status.ERROR)
    tally += "".join(f", {counts[status]} {status}" for status in others if counts[status])
    return [*lines, "", f"{report.verdict(strict=strict)} ({report.extent()}): {tally}"]
