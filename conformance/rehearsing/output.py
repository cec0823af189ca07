"""Makes a report of a rehearsal's findings, and the text for the terminal."""

import os
from collections.abc import Collection

from conformance.rehearsing.catalogue import CHECKS, Check, Finding
from conformance.rehearsing.rehearsal import RehearsalResult
from conformance.rehearsing.stage import OWN_FOLDER
from conformance.report.findings import FAULT_ID, as_required, details_of, finding_lines, wrapped
from conformance.report.terminal import plain
from conformance.results import Report, Result, Status, TrainerName
from spec import REGISTRY, Level

_MOST_LINES = 4
_OUTPUT_LINES = 15


def make_report(outcome: RehearsalResult, *, program: str, own_folder: str, required: Collection[str] = ()) -> Report:
    """Return a report with a result for each check. One that is `required` fails if it had nothing to observe."""

    def shortened(text: str) -> str:
        text = text.replace(own_folder, OWN_FOLDER)
        if os.getcwd() == os.sep:
            return text
        return text.replace(os.getcwd() + os.sep, "")

    results = []
    for check in CHECKS.values():
        result = _result(check, [finding for finding in outcome.findings if finding.check is check], outcome)
        if check.id in required:
            result = as_required(result)
        results.append(result.model_copy(update={"message": shortened(result.message)}))
    if outcome.faults:
        message = f"The watcher itself failed, so the results may be wrong.\n{outcome.faults[0]}"
        results.append(Result(id=FAULT_ID, level=Level.MUST, status=Status.ERROR, message=message))
    return Report(
        spec=REGISTRY.version,
        trainer=TrainerName(name=outcome.trainer[0], version=outcome.trainer[1]),
        complete=outcome.unfinished is None,
        results=tuple(results),
        details=details_of(results),
        unfinished=outcome.unfinished and shortened(outcome.unfinished),
        program=program,
        stopped=shortened(" ".join(filter(None, [outcome.stopped, *outcome.remarks]))) or None,
    )


def _result(check: Check, findings: list[Finding], outcome: RehearsalResult) -> Result:
    """Return a check's result: it fails on any finding with a text, and is unsupported without a finding."""
    first: dict[tuple[bool, str], str] = {}
    for finding in findings:
        if finding.text:
            first.setdefault((finding.is_note, finding.cause), finding.text)
    failures = [text for (is_note, _), text in first.items() if not is_note][:_MOST_LINES]
    notes = [f"Note: {text}" for (is_note, _), text in first.items() if is_note][:_MOST_LINES]
    if failures:
        status = Status.FAIL
        lines = [*failures, f"Harm: {check.harm}", f"Fix: {check.fix}"]
    elif findings:
        status = Status.PASS
        lines = notes
    else:
        status = Status.UNSUPPORTED
        lines = [outcome.obstacles.get(check.id.partition("/")[0]) or f"Nothing to observe: it needs {check.needs}."]
    return Result(id=check.id, level=check.level, status=status, message="\n".join(lines))


def summary(report: Report, outcome: RehearsalResult, *, strict: bool) -> str:
    """Return the text for the terminal: the findings, the obstacles and the verdict."""
    lines = list(finding_lines(report, shows_levels=True))
    for family, reason in outcome.obstacles.items():
        lines += ["", f"UNSUPPORTED {family}/*", *wrapped(reason, "  ")]
    if outcome.output.strip():
        printed = outcome.output.strip().splitlines()[-_OUTPUT_LINES:]
        lines += ["", "The job's last lines:", *(f"  {plain(line)}" for line in printed)]
    for text in (*report.known_failure_problems, *filter(None, [report.stopped, report.unfinished])):
        lines += ["", *wrapped(text)]
    lines += ["", f"{report.verdict(strict=strict)} ({plain(str(report.trainer)).strip()}): {_tally(report)}"]
    return "\n".join(lines)


def _tally(report: Report) -> str:
    counts = report.count()
    tally = f"{counts[Status.PASS]} passed, {counts[Status.FAIL]} failed"
    if counts[Status.FAIL]:
        must = sum(result.status is Status.FAIL and result.level is Level.MUST for result in report.results)
        tally += f" ({must} must)"
    for status in (Status.KNOWN, Status.ERROR, Status.UNSUPPORTED):
        if counts[status]:
            tally += f", {counts[status]} {status}"
    return tally
