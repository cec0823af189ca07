"""Reads a check's verdict on a plain list of events."""


def verdict(check, events):
    """Return "fail", "note", "pass" or "unsupported"."""
    judged = check.after(events)
    findings = list(judged.findings())
    if any(not finding.is_note for finding in findings):
        return "fail"
    if judged.obstacle or not (findings or judged.observed):
        return "unsupported"
    return "note" if findings else "pass"
