"""The one page that says what ran on which card."""

from collections import Counter

from tests.on_gpu.results import Outcome, Result

_MOST_LINES = 20


def render(heading, parts, results, seconds):
    """A part without a result is listed as not run."""
    every = [(part, results.get(part.name, Result(unfinished=Outcome.NOT_RUN))) for part in parts]
    outcomes = Counter(result.outcome for _, result in every)
    others = [f"{outcomes[each]} {each}" for each in Outcome if outcomes[each] and each is not Outcome.PASSED]
    lines = [
        f"# {heading}",
        "",
        ", ".join([f"{outcomes[Outcome.PASSED]} of {len(parts)} parts passed", *others]) + f". {seconds:.0f} s in all.",
        "",
        "| Part | Outcome | Passed | Failed | Skipped | Seconds | Subject |",
        "|---|---|---|---|---|---|---|",
    ]
    for part, result in every:
        counts = f"{result.passed} | {len(result.failures)} | {result.skips.total()} | {result.seconds:.0f}"
        lines.append(f"| {part.name} | {result.outcome} | {counts} | {part.subject} |")
    for part, result in every:
        if details := _details(result):
            lines += ["", f"## {part.name}", "", *(f"    {' '.join(each.split()):.300}" for each in details)]
    return "\n".join(lines) + "\n"


def _details(result):
    failures = [f"Failed: {each}" for each in result.failures[:_MOST_LINES]]
    if (more := len(result.failures) - _MOST_LINES) > 0:
        failures.append(f"{more} more failures are in the log.")
    return [*result.notes, *failures, *(f"Skipped {count}: {reason}" for reason, count in result.skips.items())]
