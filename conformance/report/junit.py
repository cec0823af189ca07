"""The report as JUnit XML, for CI systems. Only what fails the run is a failure there."""

import re
from collections import Counter
from xml.etree import ElementTree

from conformance.results import Report, Result, Status
from spec import Level

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def _outcome(result: Result, strict: bool) -> str | None:
    if result.status is Status.FAIL:
        return "failure" if strict or result.level is Level.MUST else "skipped"
    return {Status.PASS: None, Status.ERROR: "error"}.get(result.status, "skipped")


def _traceback(report: Report, check: str) -> str:
    detail = report.details.get(check)
    return f"\n\n{detail.traceback}" if detail and detail.traceback else ""


def render_junit(report: Report, *, strict: bool) -> str:
    cases = [(each.family, each.id, _outcome(each, strict), each.status.value, each.message) for each in report.results]
    for number, problem in enumerate(report.known_failure_problems, start=1):
        cases.append(("known-failures", f"known-failures/{number}", "failure", "outdated", problem))
    if report.unfinished and report.verdict(strict=strict) == "UNFINISHED":
        cases.append(("run", "run/finished", "error", "unfinished", report.unfinished))
    counts = Counter(outcome for _, _, outcome, _, _ in cases)
    totals = {"failures": counts["failure"], "errors": counts["error"], "skipped": counts["skipped"]}

    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", tests=str(len(cases)))
    suite.attrib |= {key: str(value) for key, value in (*totals.items(), ("name", report.trainer))}
    for family, name, outcome, status, message in cases:
        case = ElementTree.SubElement(suite, "testcase", classname=family, name=name)
        if outcome:
            ElementTree.SubElement(case, outcome, type=status, message=message).text = message + _traceback(
                report, name
            )
    ElementTree.indent(root)
    text = _NOT_XML.sub("\ufffd", ElementTree.tostring(root, "unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'
