"""What changes between two reports."""

from collections import defaultdict

from conformance.report.terminal import plain
from conformance.results import EXPLORED, Report, Result, Status

_REGRESSIONS = "Regressions"
_HEADINGS = (_REGRESSIONS, "Fixed", "Newly judged, and failing", "Newly judged, and passing", "No longer judged")


def _change(old: Result | None, new: Result | None) -> str | None:
    """Return the heading under which a check's change is listed, or `None` if it has not changed."""
    passed = old is not None and old.status is Status.PASS
    failed = old is not None and old.failed
    if new is None:
        return "No longer judged" if passed or failed else None
    if passed:  # Losing a feature breaks a program as surely as a defect in it does.
        return None if new.status is Status.PASS else _REGRESSIONS
    if failed:
        if new.failed:
            return None
        return "Fixed" if new.status is Status.PASS else "No longer judged"
    if new.failed:
        return "Newly judged, and failing"
    return "Newly judged, and passing" if new.status is Status.PASS else None


def _with_implied(report: Report, other: Report) -> dict[str, Result]:
    """Return the report's results by id, with the passes that an exploration implies.

    An exploration lists only what failed, so the other's failures that it would have met count as passed.
    """
    results = {result.id: result for result in report.results}
    ours = report.exploration
    theirs = other.exploration
    if ours and theirs and (ours.seed, ours.budget) == (theirs.seed, theirs.budget):
        held = [({"plain", *features.split("+")}, rules.split()) for features, rules in ours.held.items()]
        for result in (result for result in other.results if result.failed and result.id not in results):
            rule, _, features = result.id.removeprefix(EXPLORED).partition(".")
            if any(rule in rules and present.issuperset(features.split("+")) for present, rules in held):
                results[result.id] = result.model_copy(update={"status": Status.PASS, "message": ""})
    # The row of a rule that always held gives way to those of its failures.
    broken = {
        result.id.partition(".")[0] for result in other.results if result.failed and result.id.startswith(EXPLORED)
    }
    return {check: result for check, result in results.items() if check not in broken}


def compare(old: Report, new: Report) -> tuple[str, bool]:
    """Return the changes as text, and whether any is a regression: a check that passed, and now does not."""
    before = _with_implied(old, new)
    after = _with_implied(new, old)
    changes: dict[str | None, list[str]] = defaultdict(list)
    for check in sorted(before.keys() | after.keys()):
        changes[_change(before.get(check), after.get(check))].append(check)

    lines = [f"{old.trainer} -> {new.trainer}"]
    for name, report in (("old", old), ("new", new)):
        if not report.complete:
            lines.append(f"The {name} report is not complete.")
    if old.spec != new.spec:
        lines.append(f"The reports are against different specs: {old.spec} and {new.spec}.")
    for heading in filter(changes.get, _HEADINGS):
        lines += ["", f"{heading} ({len(changes[heading])})"]
        for check in changes[heading]:
            result = after.get(check) or before[check]
            lines.append(f"  {check} ({result.level})")
            if heading == _REGRESSIONS:
                lines.append(f"      now {result.status}: {result.message}")
    regressed, fixed, unchanged = (len(changes[heading]) for heading in (_REGRESSIONS, "Fixed", None))
    lines += ["", f"{regressed} regressed, {fixed} fixed, {unchanged} unchanged"]
    return "\n".join(map(plain, lines)), bool(regressed)
