"""The report as JUnit XML, for CI systems. Only what fails the run is a failure there."""

import re
from collections import Counter
from typing import NamedTuple
from xml.etree import ElementTree

from conformance.results import Report, Result, Status
from spec import Level

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


class _TestCase(NamedTuple):
    family: str
    name: str
    outcome: str | None
    """The element inside the test case, which a pass does not have."""
    status: str
    message: str


def _outcome(result: Result, strict: bool) -> str | None:
    """Return the element that stands for the result, or `None` for a pass."""
    if result.status is Status.FAIL:
        return "failure" if strict or result.level is Level.MUST else "skipped"
    return {Status.PASS: None, Status.ERROR: "error"}.get(result.status, "skipped")


def _traceback(report: Report, check: str) -> str:
    detail = report.details.get(check)
    return f"\n\n{detail.traceback}" if detail and detail.traceback else ""


def render_junit(report: Report, *, strict: bool) -> str:
    cases = [
        _TestCase(result.family, result.id, _outcome(result, strict), result.status.value, result.message)
        for result in report.results
    ]
    for number, problem in enumerate(report.known_failure_problems, start=1):
        cases.append(_TestCase("known-failures", f"known-failures/{number}", "failure", "outdated", problem))
    if report.unfinished and report.verdict(strict=strict) == "UNFINISHED":
        cases.append(_TestCase("run", "run/finished", "error", "unfinished", report.unfinished))
    counts = Counter(case.outcome for case in cases)
    totals = {"failures": counts["failure"], "errors": counts["error"], "skipped": counts["skipped"]}

    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", tests=str(len(cases)))
    suite.attrib |= {key: str(value) for key, value in (*totals.items(), ("name", report.trainer))}
    for case in cases:
        element = ElementTree.SubElement(suite, "testcase", classname=case.family, name=case.name)
        if case.outcome:
            finding = ElementTree.SubElement(element, case.outcome, type=case.status, message=case.message)
            finding.text = case.message + _traceback(report, case.name)
    ElementTree.indent(root)
    text = _NOT_XML.sub("\ufffd", ElementTree.tostring(root, "unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'
