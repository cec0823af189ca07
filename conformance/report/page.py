"""The report as one self-contained HTML page. Every text from outside goes through `escape`."""

from collections.abc import Iterable
from html import escape
from importlib.resources import files
from string import Template

from conformance.results import Detail, Report, Result, Status, Traces
from spec import REGISTRY, Owner

_HOOK_FAMILIES = ("profiling", "arguments", "logging", "errors")
_LINES_AROUND = 6


def _cell(results: dict[str, Result], site: str) -> str:
    present = [results[f"{family}/{site}"] for family in _HOOK_FAMILIES if f"{family}/{site}" in results]
    marks = (
        f'<a class="mark {each.status}" href="#{escape(each.id)}" title="{escape(each.id)}: {each.status}">'
        f"{each.family[0].upper()}{'!' if each.failed or each.status is Status.ERROR else ''}</a>"
        for each in present
    )
    return f"<td>{''.join(marks)}</td>"


def _grid(report: Report) -> str:
    results = {result.id: result for result in report.results}
    rows = ["<tr><th>Hook</th>" + "".join(f"<th>{owner}</th>" for owner in Owner) + "</tr>"]
    custom = (each.removeprefix("order/custom.") for each in results if each.startswith("order/custom."))
    for name in dict.fromkeys([*(hook.name for hook in REGISTRY.hooks), *custom]):
        cells = "".join(_cell(results, f"{owner}.{name}") for owner in Owner)
        if "<a" in cells:
            rows.append(f"<tr><th>{escape(name)}</th>{cells}</tr>")
    return "\n".join(rows)


def _traces(traces: Traces) -> str:
    at = traces.first_difference
    rows = []
    for index in range(
        max(0, at - _LINES_AROUND), min(at + _LINES_AROUND, max(len(traces.expected), len(traces.observed)))
    ):
        cells = "".join(
            f"<td>{escape(''.join(trace[index : index + 1]))}</td>" for trace in (traces.expected, traces.observed)
        )
        rows.append(f'<tr class="{"differs" * (index == at)}"><th>{index + 1}</th>{cells}</tr>')
    return f'<table class="trace"><tr><th></th><th>Expected</th><th>Observed</th></tr>{"".join(rows)}</table>'


def _result(result: Result, detail: Detail | None) -> str:
    parts = [f'<p class="why">{escape(detail.cause)}</p>'] if detail and detail.cause not in result.message else []
    parts += [f"<p>{escape(result.message)}</p>"] if result.message else []
    parts += [_traces(detail.traces)] if detail and detail.traces else []
    return (
        f'<li id="{escape(result.id)}" data-status="{result.status}" data-level="{result.level}" '
        f'data-family="{escape(result.family)}"><span class="mark {result.status}">{result.status}</span> '
        f"<code>{escape(result.id)}</code> <small>{result.level}</small>{''.join(parts)}</li>"
    )


def _each(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def render_page(report: Report, *, strict: bool = False) -> str:
    counts = report.count()
    order = (Status.ERROR, Status.FAIL, Status.KNOWN, Status.UNSUPPORTED, Status.PASS)
    results = sorted(report.results, key=lambda result: (order.index(result.status), result.level))
    notes = [*report.adapter_notes(), *report.known_failure_problems, *filter(None, [report.unfinished])]
    return Template(files(__package__).joinpath("page.html").read_text(encoding="utf-8")).substitute(
        trainer=escape(str(report.trainer)),
        spec=escape(report.spec),
        verdict=report.verdict(strict=strict),
        judged=report.extent(),
        tally=" ".join(
            f'<span class="mark {status}">{counts[status]} {status}</span>' for status in Status if counts[status]
        ),
        notes=_each("p", notes),
        statuses=_each("option", Status),
        families=_each("option", sorted({result.family for result in results})),
        grid=_grid(report),
        results="\n".join(_result(result, report.details.get(result.id)) for result in results),
    )
