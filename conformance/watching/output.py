"""Prints what watching has found, and writes the files that were asked for."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path

from conformance.report.files import UsageError, check_writable, render_json, write_text
from conformance.report.findings import finding_lines, wrapped
from conformance.report.junit import render_junit
from conformance.report.known_failures import KnownFailures
from conformance.report.page import render_page
from conformance.report.terminal import plain
from conformance.results import Report, Status, Training
from conformance.watching.checks import all_checks
from conformance.watching.measures.parameters import Fate
from conformance.watching.merging import NOT_FOLLOWED, MergedRun
from conformance.watching.page import figures_of, render_run
from spec.profiling.comparison import across_ranks
from spec.profiling.saved import as_text


@dataclass
class Files:
    json: Path | None = None
    html: Path | None = None
    junitxml: Path | None = None
    profile: Path | None = None
    known_failures: Path | None = None

    def prepare(self, script: Path | None = None) -> None:
        """Refuse before the run what would fail after it. The paths then hold wherever the program goes."""
        named = {field.name: path.absolute() for field in fields(self) if (path := getattr(self, field.name))}
        vars(self).update(named)
        everything = [path.resolve() for path in (*named.values(), script) if path]
        if len(set(everything)) < len(everything):
            raise UsageError("Two arguments name the same file, and one would overwrite the other. Give each its own.")
        outputs = [path for path in (self.json, self.html, self.junitxml, self.profile) if path]
        for path in outputs:
            check_writable(path)
        self._written_at = {path: _written_at(path) for path in outputs}
        self._known = self.known_failures and KnownFailures(self.known_failures, all_checks())

    def known_ids(self) -> frozenset[str]:
        """Return the ids of the checks that are listed as known failures."""
        return self._known.excused() if self._known else frozenset()

    def write(self, outcome: MergedRun, *, strict: bool) -> tuple[MergedRun, list[str]]:
        """Return the outcome with its known failures marked, and what could not be written."""
        report = self._known.apply(outcome.report) if self._known else outcome.report
        if not report.complete:  # The run may have ended before the failure that is listed.
            report = report.model_copy(update={"known_failure_problems": ()})
        outcome = outcome._replace(report=report)
        unwritten = []
        for path, render in self._texts(outcome, strict=strict).items():
            try:
                write_text(path, render())
            except UsageError as error:
                unwritten.append(str(error))
        return outcome, unwritten

    def _texts(self, outcome: MergedRun, *, strict: bool) -> dict[Path, Callable[[], str]]:
        report = outcome.report
        asked_for: dict[Path | None, Callable[[], str]] = {
            self.json: partial(render_json, report, strict=strict),
            self.html: lambda: render_page(report, strict=strict, opening=render_run(outcome)),
            self.junitxml: partial(render_junit, report, strict=strict),
            self.profile: partial(as_text, outcome.profile),
        }
        texts = {path: render for path, render in asked_for.items() if path}
        # The watchers of the job's other ranks may have been given the same paths. The first rank's has the right.
        if first_rank := min(outcome.rank_profiles, default=0):
            free = {path: render for path, render in texts.items() if _written_at(path) == self._written_at[path]}
            texts = free | {_of_rank(path, first_rank): render for path, render in texts.items()}
        if self.profile:
            for rank, profile in outcome.rank_profiles.items():
                texts[_of_rank(self.profile, rank)] = partial(as_text, profile)
        return texts


def _of_rank(path: Path, rank: int) -> Path:
    return path.with_stem(f"{path.stem}-{rank}")


def _written_at(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None


def summary(outcome: MergedRun, *, strict: bool) -> str:
    """Return the failures, the notes, the run's figures, its profile and the verdict, in this order."""
    report = outcome.report
    lines = list(finding_lines(report))
    if report.training is not None:
        lines += _parts(report.training)
    lines += ["", outcome.profile.summary() or "No trainer, loader, module or optimizer of torch's was seen to run."]
    if len(outcome.rank_profiles) > 1:
        lines += ["", across_ranks(list(outcome.rank_profiles.values()), waits_in_backward=True)]
    if report.training is not None and report.training.updates:
        lines += ["", *wrapped(figures_of(report.training))]
    obstacles = _obstacles(report)
    for reason, check_ids in obstacles.items():
        lines += ["", *wrapped(f"UNSUPPORTED {', '.join(check_ids)}")]
        lines += [line for text in reason.splitlines() for line in wrapped(text, "  ")]
    for text in (*report.known_failure_problems, *filter(None, [report.stopped, report.unfinished])):
        lines += ["", *wrapped(text)]
    tally = _tally(report, not_followed=sum(map(len, obstacles.values())))
    lines += ["", f"{report.verdict(strict=strict)} ({plain(str(report.trainer)).strip()}): {tally}"]
    return "\n".join(lines[1:])


def _parts(training: Training) -> list[str]:
    """Return the table of parameters, or one line if all of them were trained."""
    parts = training.parts
    if not parts:
        return []
    if not any(part.frozen or part.unused or part.stuck for part in parts):
        return ["", f"All {sum(part.trained for part in parts):,} weights were trained."]
    fates = [fate.value for fate in Fate]
    rows = [["Weights", *fates]]
    rows += [
        [plain(part.name), *(f"{getattr(part, fate):,}" if getattr(part, fate) else "" for fate in fates)]
        for part in parts
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [""]
    for name, *counts in rows:
        cells = (count.rjust(width) for count, width in zip(counts, widths[1:], strict=True))
        lines.append("  ".join([name.ljust(widths[0]), *cells]).rstrip())
    return lines


def _tally(report: Report, *, not_followed: int) -> str:
    counts = report.count()
    parts = [f"{counts[Status.PASS]} passed", f"{counts[Status.FAIL]} failed"]
    parts += [f"{counts[status]} {status}" for status in (Status.KNOWN, Status.ERROR) if counts[status]]
    if notes := sum(result.has_note for result in report.results):
        parts.append(f"{notes} with a note")
    if not_followed:
        parts.append(f"{not_followed} not followed")
    parts.append(f"{counts[Status.UNSUPPORTED] - not_followed} with nothing to observe")
    return ", ".join(parts)


def _obstacles(report: Report) -> dict[str, list[str]]:
    """Return the ids of the checks that could not be followed, by the reason."""
    found = defaultdict(list)
    for result in report.results:
        if result.status is Status.UNSUPPORTED and result.message.startswith(NOT_FOLLOWED):
            found[result.message.removeprefix(NOT_FOLLOWED)].append(result.id)
    return found
