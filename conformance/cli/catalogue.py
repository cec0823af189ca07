"""Describes the checks: for `list`, for `explain`, and as a page of the manual."""

from collections import defaultdict
from contextlib import suppress

from conformance.checks import all_checks
from conformance.contract import Capabilities, Feature
from conformance.judging.judge import Check, Judge
from conformance.ledger import Ledger
from conformance.rehearsing.catalogue import CHECKS as REHEARSED_CHECKS
from conformance.report.files import UsageError
from conformance.scenario import Scenario
from conformance.watching.checks import all_checks as watched_checks
from spec import REGISTRY, Level, Registry
from spec.generate.reference_page import NOTICE
from spec.spelling import closest


class _ScenarioRecorder:
    """Stands in for a trainer, to learn which scenario a check asks for first."""

    first: Scenario | None = None

    def __init__(self, registry: Registry) -> None:
        hooks = frozenset(map(str, registry.sites()))
        self.capabilities = Capabilities(name="any", version="", hooks=hooks, features=frozenset(Feature))

    def run(self, scenario: Scenario) -> Ledger:
        self.first = scenario
        raise _Recorded


class _Recorded(BaseException):
    """Ends a check at its first request, past anything that the check catches."""


def listing(registry: Registry = REGISTRY) -> str:
    checks = all_checks(registry.custom_hooks())
    return _columns([(id, check.level, check.reason) for id, check in sorted(checks.items())])


def watch_listing() -> str:
    return _columns([(id, check.level, check.holds) for id, check in sorted(watched_checks().items())])


def rehearse_listing() -> str:
    return _columns([(id, check.level, check.holds) for id, check in REHEARSED_CHECKS.items()])


def _columns(rows: list[tuple[str, Level, str]]) -> str:
    width = max(len(id) for id, _, _ in rows)
    return "\n".join(f"{id:<{width}}  {level:<6}  {reason}" for id, level, reason in rows)


def explanation(check_id: str, registry: Registry = REGISTRY) -> str:
    """Return a check's level, its reason, and the first scenario that it runs."""
    checks = all_checks(registry.custom_hooks())
    check = checks.get(check_id)
    if check is None:
        close = closest(check_id, [*checks, *watched_checks(), *REHEARSED_CHECKS], count=3)
        hint = f"Did you mean {' or '.join(close)}?" if close else "The `list` command shows the ids."
        raise UsageError(f"There is no check {check_id!r}. {hint}")
    trainer = _ScenarioRecorder(registry)
    with suppress(_Recorded):
        check.judge(Judge(trainer))
    return f"{check.id} ({check.level})\n{check.reason}\nIts first scenario is {trainer.first}"


def render_watch_table() -> str:
    """Return the table of the manual's page on `watch`."""
    rows = [f"| `{id}` | {check.fails_when} | {check.sound} |" for id, check in watched_checks().items()]
    return "\n".join(["| Check | Fails when | Sound, or a note |", "|---|---|---|", *rows])


def render_catalogue() -> str:
    """Return the manual's page of all checks."""
    groups: dict[str, dict[tuple[str, str], list[Check]]] = defaultdict(lambda: defaultdict(list))
    for check in all_checks().values():
        groups[check.id.partition("/")[0]][check.level, check.reason].append(check)
    lines = [NOTICE, "# Check catalogue", "", f"There are {len(all_checks())} checks. An id is `<family>/<name>`."]
    for family, by_reason in groups.items():
        lines += ["", f"## {family}", "", "| Level | What has to hold, and why | Names |", "|---|---|---|"]
        for (level, reason), checks in by_reason.items():
            names = ", ".join(f"`{check.id.partition('/')[2]}`" for check in checks)
            folded = f"<details><summary>{len(checks)} checks</summary>{names}</details>" if len(checks) > 6 else names
            lines.append(f"| {level} | {reason} | {folded} |")
    lines += [
        "",
        "## Checks of a watched run",
        "",
        f"[`watch`](../watch.md) has {len(watched_checks())} more, on a program's own run.",
    ]
    lines += ["", "| Id | Level | What has to hold | The harm if not |", "|---|---|---|---|"]
    lines += [f"| `{id}` | {check.level} | {check.holds} | {check.harm} |" for id, check in watched_checks().items()]
    lines += [
        "",
        "## Checks of a rehearsed job",
        "",
        f"[`rehearse`](../rehearse.md) has {len(REHEARSED_CHECKS)} more, from experiments on a whole job.",
    ]
    lines += ["", "| Id | Level | What has to hold | The harm if not |", "|---|---|---|---|"]
    lines += [f"| `{id}` | {check.level} | {check.holds} | {check.harm} |" for id, check in REHEARSED_CHECKS.items()]
    return "\n".join(lines) + "\n"
