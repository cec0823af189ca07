"""Renders the compatibility matrix from the committed results."""

from collections import defaultdict

from conformance.checks import all_checks
from spec.generate.reference_page import NOTICE
from tests.releases import recorded
from tests.releases.defects import DEFECTS

_MARKS = {"pass": "✓", "fail": "**✗**", "unsupported": "·", "error": "error"}


def _table(header, rows):
    return [f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows)]


def _cell(results, family):
    """How many of the family's checks fail, or a dot if none could be judged."""
    ids = {check for check in all_checks() if check.startswith(f"{family}/")}
    return "·" if ids <= set(results["unsupported"]) else len(ids.intersection(results["fail"])) or ""


def _by_family(heading, results):
    families = list(dict.fromkeys(check.partition("/")[0] for check in all_checks()))
    rows = []
    for release, each in results.items():
        must = sum(all_checks()[check].level == "must" for check in each["fail"] if check in all_checks())
        judged = each["checks"] - len(each["unsupported"]) - len(each["error"])
        rows.append([release, judged, len(each["fail"]), must, *(_cell(each, family) for family in families)])
    return _table([heading, "Judged", "Failed", "Of those, must", *families], rows)


def _bridges(results):
    releases = defaultdict(list)
    for release, each in results.items():
        for bridge in each["bridges"]:
            releases[bridge].append(release)
    return _table(
        ["Bridge", "Releases"], [[bridge, f"{names[0]} to {names[-1]}"] for bridge, names in releases.items()]
    )


def render_matrix():
    results = {release: recorded.read(release) for release in recorded.releases()}
    others = {f"{name} {recorded.read(name)['version']}": recorded.read(name) for name in recorded.OTHER_TRAINERS}
    defects = [
        [
            defect.summary,
            f"`{defect.checks[0]}`",
            *(_MARKS[recorded.status(each, defect.checks[0])] for each in results.values()),
        ]
        for defect in DEFECTS
    ]
    lines = [
        NOTICE,
        "# Compatibility matrix",
        "",
        f"The {len(all_checks())} checks, on unmodified releases of each trainer,",
        "with torch 2.13.0 on CPU and Python 3.11.",
        "`tox -m matrix` repeats the runs; [tests/releases/results](../../tests/releases/results) has every id that",
        "does not pass. A release is held to today's contract, so a failure in an old one can be behaviour that was",
        "intended then. Only [the failures of the newest](../findings.md) are each confirmed without the suite.",
        "",
        "## Failed checks by family",
        "",
        "A dot marks a family in which the trainer has nothing to judge.",
        "",
        *_by_family("pytorch-lightning", results),
        "",
        *_by_family("Other trainers", others),
        "",
        "## Known defects of Lightning",
        "",
        "✓ passes, **✗** fails, · the release lacks the feature. A check can fail for another cause in other releases.",
        "",
        *_table(["Defect", "Check", *results], defects),
        "",
        "## Bridges",
        "",
        "What the adapter does to run a release on today's Python and torch. Each report lists its own.",
        "",
        *_bridges(results),
    ]
    return "\n".join(lines) + "\n"
