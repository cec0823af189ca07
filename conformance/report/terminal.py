"""Progress while the checks run, and a verdict that fits one screen."""

import os
import re
import shlex
import sys
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from conformance.results import Report, Result, Status
from spec import Level

WRAPPER_VARIABLE = "_HOOK_CONFORMANCE_WRAPPER"  # Set to its own command by a program that starts the suite.
_WIDTH = 100
_CAUSES_EXPLAINED = 3
_CAUSES_LISTED = 10
_PROBLEMS_SHOWN = 5


def plain(text: str) -> str:
    """Text from a trainer or a file, without the control characters that could drive a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


class Progress:
    """One line for each check if verbose; otherwise a counter in a terminal, and a line for each tenth in a log."""

    def __init__(self, *, verbose: bool) -> None:
        self._verbose = verbose
        self._stream = sys.stdout

    def __call__(self, result: Result, done: int, total: int) -> None:
        if self._verbose:
            text = f"{result.status:<11} {result.id}{'  ' * bool(result.message)}{plain(result.message)}\n"
        elif self._stream.isatty() and os.environ.get("TERM") != "dumb":
            text = f"\r{done}/{total} checks" + ("\r\033[K" if done == total else "")
        else:
            text = f"{done}/{total} checks\n" if total >= 100 and done * 10 // total > (done - 1) * 10 // total else ""
        print(text, end="", file=self._stream, flush=True)


def _wrapped(text: str, indent: str, lines: int | None = None) -> list[str]:
    options = {"initial_indent": indent, "subsequent_indent": indent, "placeholder": " ..."}
    return textwrap.wrap(plain(text), _WIDTH, max_lines=lines, break_long_words=False, **options)  # type: ignore[arg-type]


def _table(report: Report) -> Iterator[str]:
    families: dict[str, Counter[Status]] = defaultdict(Counter)
    for result in report.results:
        families[result.family][result.status] += 1
    yield f"{'':<11}" + "".join(f"{status:>{len(status) + 3}}" for status in Status) + f"{'judged':>13}"
    for name, counts in (*families.items(), ("all", report.count())):
        judged = f"{counts.total() - counts[Status.UNSUPPORTED] - counts[Status.ERROR]}/{counts.total()}"
        cells = "".join(f"{counts[status] or '.':>{len(status) + 3}}" for status in Status)
        yield f"{name:<11}{cells}{judged:>13}"


def _groups(report: Report) -> list[tuple[str, list[Result]]]:
    """Errors, then `must` failures, then `should` ones; the largest group first."""
    groups: dict[tuple[bool, bool, str], list[Result]] = defaultdict(list)
    for result in report.results:
        if result.status in (Status.FAIL, Status.ERROR):
            cause = report.details[result.id].cause
            groups[result.status is Status.FAIL, result.level is Level.SHOULD, cause].append(result)
    ordered = sorted(groups.items(), key=lambda group: (*group[0][:2], -len(group[1])))
    return [(cause, results) for (*_, cause), results in ordered]


def _causes(groups: list[tuple[str, list[Result]]]) -> Iterator[str]:
    few = sum(len(results) for _, results in groups) <= _CAUSES_EXPLAINED
    for place, (cause, results) in enumerate(groups[:_CAUSES_LISTED]):
        first = results[0]
        label = "ERROR" if first.status is Status.ERROR else first.level.upper()
        more = f" and {len(results) - 4} more" if len(results) > 4 else ""
        yield from _wrapped(f"{label} {', '.join(result.id for result in results[:4])}{more}", "", 2)
        if few:
            yield from (line for result in results for line in _wrapped(result.message, "    "))
        elif place < _CAUSES_EXPLAINED:
            yield from _wrapped(cause if first.status is Status.ERROR else first.message, "    ", 3)
    if rest := groups[_CAUSES_LISTED:]:
        hidden = sum(len(results) for _, results in rest)
        yield f"... and {hidden} more checks, with {len(rest)} causes. -v or --html shows them all."


def run_command() -> str:
    """How the user would type `run`, given how they started this program."""
    if wrapper := os.environ.get(WRAPPER_VARIABLE):
        return wrapper
    if "TOX_ENV_NAME" in os.environ:
        # Not tox itself: without the user's `-x` options, it would remake the environment and lose the trainer.
        return f"{shlex.quote(sys.executable)} -m conformance run"
    return "hook-conformance run" if sys.argv[0].endswith("hook-conformance") else "python -m conformance run"


def summary(report: Report, target: str, *, strict: bool, spec_file: Path | None = None) -> str:
    groups, counts = _groups(report), report.count()
    lines = [
        f"{plain(str(report.trainer))}, against spec {report.spec}",
        *(line for note in report.adapter_notes() for line in _wrapped(note, "", 2)),
    ]
    lines += _table(report)
    if groups:
        lines += ["", *_causes(groups)]
        chosen = ["--trainer", target, *(["--spec", str(spec_file)] if spec_file else [])]
        lines += [f"Rerun one: {run_command()} {shlex.join([*chosen, '-v', '-k', groups[0][1][0].id])}"]
    problems = report.known_failure_problems
    lines += [line for problem in problems[:_PROBLEMS_SHOWN] for line in _wrapped(problem, "")]
    if len(problems) > _PROBLEMS_SHOWN:
        lines += [f"... and {len(problems) - _PROBLEMS_SHOWN} more such entries. --update-known-failures mends them."]
    lines += _wrapped(report.unfinished or "", "", 5)
    must = sum(result.status is Status.FAIL and result.level is Level.MUST for result in report.results)
    tally = f"{counts[Status.PASS]} passed, {counts[Status.FAIL]} failed{f' ({must} must)' * bool(counts[Status.FAIL])}"
    others = (Status.KNOWN, Status.UNSUPPORTED, Status.ERROR)
    tally += "".join(f", {counts[each]} {each}" for each in others if counts[each])
    return "\n".join([*lines, "", f"{report.verdict(strict=strict)} ({report.extent()}): {tally}"])
