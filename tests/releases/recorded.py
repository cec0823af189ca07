"""The committed results: for each Lightning release and each other trainer, the ids of the checks that do not pass."""

import json
from pathlib import Path

from packaging.version import Version

from conformance.checks import all_checks

FOLDER = Path(__file__).parent / "results"
TESTED_TRAINERS = ("ignite", "transformers", "torchtnt")
"""Those that the default test run has installed."""
OTHER_TRAINERS = (*TESTED_TRAINERS, "skorch", "mmengine", "fastai", "keras")


def releases():
    return sorted((path.stem for path in FOLDER.glob("[0-9]*.json")), key=Version)


def read(release):
    return json.loads((FOLDER / f"{release}.json").read_text(encoding="utf-8"))


def write(release, results):
    (FOLDER / f"{release}.json").write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")


def condense(report):
    results = {"format": 1, "version": report.trainer.version, "checks": len(report.results)}
    results |= {"overrides": list(report.overrides), "bridges": list(report.bridges)}
    for status in ("error", "fail", "unsupported"):
        results[status] = [result.id for result in report.results if result.status == status]
    return results


def updated(committed, report):
    """The committed results, with the verdicts of a report on some of the checks in place of theirs.

    They are then for today's checks, so the report has to have all that are new.
    """
    found, judged = condense(report), {result.id for result in report.results}
    for status in ("error", "fail", "unsupported"):
        found[status] = sorted(({*committed[status]} & all_checks().keys()) - judged | {*found[status]})
    return found | {"checks": len(all_checks())}


def status(results, check_id):
    return next((name for name in ("error", "fail", "unsupported") if check_id in results[name]), "pass")
