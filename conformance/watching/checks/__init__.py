"""The checks of a watched run, one in each file. A file whose name starts with `_` holds what several share."""

from functools import cache

from conformance.watching.check import Check
from conformance.watching.discovery import classes_in


@cache
def all_checks() -> dict[str, type[Check]]:
    """Return the checks by id, in the order of their ids."""
    by_id: dict[str, type[Check]] = {}
    for check in classes_in(__name__, Check):
        missing = [name for name in ("id", "holds", "needs", "fails_when", "harm", "fix") if not hasattr(check, name)]
        if missing:
            raise TypeError(f"The check in {check.__module__} has no {', '.join(missing)}.")
        if check.id in by_id:
            raise TypeError(f"{check.__module__} and {by_id[check.id].__module__} both have the id {check.id}.")
        by_id[check.id] = check
    return dict(sorted(by_id.items()))
