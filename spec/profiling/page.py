"""A profile as HTML: the phases as a bar, and the call tree as nested bars."""

from collections import defaultdict
from pathlib import Path

from spec.profiling.record import ProfileRecord
from spec.profiling.text import duration
from spec.profiling.verdict import verdict

_DEEPEST = 40


def render_profile(profile: ProfileRecord, *, whole_page: bool = True) -> str:
    """Return a page that needs no other file or, without `whole_page`, a section for another page."""
    from jinja2 import Environment, StrictUndefined  # Importing a trainer should not pay for it.

    inside = defaultdict(list)
    for row in sorted(profile.tree(), key=lambda row: -row.total_time):
        if len(row.path) <= _DEEPEST:
            inside[row.path[:-1]].append(row)
    environment = Environment(autoescape=True, undefined=StrictUndefined)
    environment.filters["duration"] = duration
    page = environment.from_string(Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8")).render(
        profile=profile,
        wall=profile.wall_time or 1.0,
        verdict=verdict(profile),
        inside=inside,
        phases={row.path: profile.phase_at(row.path) for row in profile.tree()},
        whole_page=whole_page,
    )
    return page.encode(errors="backslashreplace").decode()
