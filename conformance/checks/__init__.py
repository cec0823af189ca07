"""Every check, by family."""

from functools import cache

from conformance.checks import arguments, effects, errors, fetch, isolation, logs, order, profiling, resume, transfer
from conformance.judge import Check

_FAMILIES = (profiling, transfer, fetch, order, arguments, logs, resume, errors, isolation, effects)


@cache
def all_checks() -> dict[str, Check]:
    """The checks by id, family after family."""
    checks = [check for family in _FAMILIES for check in family.checks()]
    by_id = {check.id: check for check in checks}
    assert len(by_id) == len(checks), "two checks share an id"
    return by_id
