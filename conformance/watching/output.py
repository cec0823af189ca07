"""Prints what watching has found, and writes the files that were asked for."""

import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path

from conformance.report.files import UsageError, check_writable, render_json, write_text
from conformance.report.junit import render_junit
from conformance.report.known_failures import KnownFailures
from conformance.report.page import render_page
from conformance.report.terminal import plain
from conformance.results import Report, Status
from conformance.watching.catalogue import CHECKS
from conformance.watching.records import Outcome
from spec.profiling.comparison import across_ranks
from spec.profiling.page import render_profile
from spec.profiling.saved import as_text
from spec.profiling.text import WIDTH


@dataclass
class Files:
    json: Path | None = None
    html: Path | None = None
    junitxml: Path | None = None
    profile: Path | None = None
    known_failures: Path | None = None

    def prepare(self, script: Path | None = None) -> None:
        """Refuse before the run what would fail after it. The paths then hold wherever the program goes."""
        named = {each.name: path.absolute() for each in fields(self) if (path := getattr(self, each.name))}
        vars(self).update(named)
        everything = [path.resolve() for path in (*named.values(), script) if path]
        if len(set(everything)) < len(everything):
            raise UsageError("Two arguments name the same file, and one would overwrite the other. Give each its own.")
        for path in filter(None, (self.json, self.html, self.junitxml, self.profile)):
            check_writable(path)
        self._known = self.known_failures and KnownFailures(self.known_failures, CHECKS)

    def write(self, outcome: Outcome, *, strict: bool) -> tuple[Outcome, list[str]]:
        """The outcome with its known failures marked, and what could not be written."""
        report = self._known.apply(outcome.report) if self._known else outcome.report
        if not report.complete:  # The run may have ended before the failure that is listed.
            report = report.model_copy(update={"known_failure_problems": ()})
        texts: dict[Path | None, Callable[[], str]] = {
            self.json: lambda: render_json(report, strict=strict),
            self.html: lambda: render_page(
                report, strict=strict, opening=render_profile(outcome.profile, whole_page=False)
            ),
            self.junitxml: lambda: render_junit(report, strict=strict),
            self.profile: lambda: as_text(outcome.profile),
        }
        for rank, profile in enumerate(outcome.rank_profiles if self.profile else ()):
            assert self.profile is not None
            texts[self.profile.with_stem(f"{self.profile.stem}-{rank}")] = partial(as_text, profile)
        unwritten = []
        for path, render in texts.items():
            try:
                if path:
                    write_text(path, render())
            except UsageError as error:
                unwritten.append(str(error))
        return outcome._replace(report=report), unwritten


def summary(outcome: Outcome, *, strict: bool) -> str:
    report, counts = outcome.report, outcome.report.count()
    lines = [outcome.profile.summary() or "No trainer, loader, module or optimizer of torch's was seen to run."]
    if len(outcome.rank_profiles) > 1:
        lines += ["", across_ranks(outcome.rank_profiles, waits_in_backward=True)]
    lines += _findings(report)
    for text in (*report.known_failure_problems, *filter(None, [report.unfinished])):
        lines += ["", *_wrapped(text, "")]
    tally = f"{counts[Status.PASS]} passed, {counts[Status.FAIL]} failed"
    tally += "".join(f", {counts[each]} {each}" for each in (Status.KNOWN, Status.ERROR) if counts[each])
    tally += f", {counts[Status.UNSUPPORTED]} with nothing to observe"
    return "\n".join([*lines, "", f"{report.verdict(strict=strict)} ({plain(str(report.trainer)).strip()}): {tally}"])


def _findings(report: Report) -> Iterator[str]:
    labels = {Status.ERROR: "ERROR", Status.FAIL: "FAIL", Status.KNOWN: "KNOWN", Status.PASS: "NOTE"}
    for status, label in labels.items():
        for result in report.results:
            if result.status is status and result.message:
                yield from ("", f"{label} {result.id}")
                for line in result.message.splitlines():
                    yield from _wrapped(line.removeprefix("Note: "), "  ")


def _wrapped(text: str, indent: str) -> list[str]:
    return textwrap.wrap(
        plain(text),
        WIDTH,
        initial_indent=indent,
        subsequent_indent=indent * 2,
        break_long_words=False,
        break_on_hyphens=False,
    )
