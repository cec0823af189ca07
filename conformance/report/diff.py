"""What changes between two reports."""

from collections import defaultdict

from conformance.report.terminal import plain
from conformance.results import Report, Result, Status

_REGRESSIONS = "Regressions"
_HEADINGS = (_REGRESSIONS, "Fixed", "Newly judged, and failing", "Newly judged, and passing", "No longer judged")


def _change(old: Result | None, new: Result | None) -> str | None:
    passed, failed = old is not None and old.status is Status.PASS, old is not None and old.failed
    if new is None:
        return "No longer judged" if passed or failed else None
    if passed:  # Losing a feature breaks a program as surely as a defect in it does.
        return None if new.status is Status.PASS else _REGRESSIONS
    if failed:
        return None if new.failed else "Fixed" if new.status is Status.PASS else "No longer judged"
    if new.failed:
        return "Newly judged, and failing"
    return "Newly judged, and passing" if new.status is Status.PASS else None


def compare(old: Report, new: Report) -> tuple[str, bool]:
    """The changes as text, and whether any is a regression: a check that passed, and now does not."""
    before, after = ({result.id: result for result in report.results} for report in (old, new))
    changes: dict[str | None, list[str]] = defaultdict(list)
    for check in sorted(before.keys() | after.keys()):
        changes[_change(before.get(check), after.get(check))].append(check)

    lines = [f"{old.trainer} -> {new.trainer}"]
    lines += [f"The {name} report is not complete." for name, each in (("old", old), ("new", new)) if not each.complete]
    if old.spec != new.spec:
        lines.append(f"The reports are against different specs: {old.spec} and {new.spec}.")
    for heading in filter(changes.get, _HEADINGS):
        lines += ["", f"{heading} ({len(changes[heading])})"]
        for check in changes[heading]:
            result = after.get(check) or before[check]
            lines.append(f"  {check} ({result.level})")
            if heading == _REGRESSIONS:
                lines.append(f"      now {result.status}: {result.message}")
    regressed, fixed, unchanged = (len(changes[each]) for each in (_REGRESSIONS, "Fixed", None))
    lines += ["", f"{regressed} regressed, {fixed} fixed, {unchanged} unchanged"]
    return "\n".join(map(plain, lines)), bool(regressed)
