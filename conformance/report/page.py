"""The report as one self-contained HTML page."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from conformance.results import Report, Status
from spec import REGISTRY, Owner

_HOOK_FAMILIES = ("profiling", "arguments", "logging", "errors")
_AMISS = (Status.ERROR, Status.FAIL, Status.KNOWN)
_WORST_FIRST = (*_AMISS, Status.UNSUPPORTED, Status.PASS)


def render_page(report: Report, *, strict: bool = False, opening: str = "") -> str:
    """Return the page. `opening` is HTML that goes above the checks."""
    by_id = {result.id: result for result in report.results}
    custom = (id.removeprefix("order/custom.") for id in by_id if id.startswith("order/custom."))
    # For each hook and each owner, the results of the families that have a check for every hook.
    grid = {
        name: [
            list(filter(None, (by_id.get(f"{family}/{owner}.{name}") for family in _HOOK_FAMILIES))) for owner in Owner
        ]
        for name in (*(hook.name for hook in REGISTRY.hooks), *custom)
    }
    results = sorted(report.results, key=lambda result: (_WORST_FIRST.index(result.status), result.level))
    environment = Environment(loader=PackageLoader("conformance", "report"), autoescape=True, undefined=StrictUndefined)
    page = environment.get_template("page.html.jinja")
    return page.render(
        report=report,
        causes=report.causes(),
        findings=[result for result in results if report.program and (result.has_note or result.status in _AMISS)],
        strict=strict,
        results=results,
        grid=grid,
        opening=opening,
        statuses=Status,
        owners=Owner,
    )
