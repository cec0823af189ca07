"""Every check, by family."""

from functools import cache

from conformance.checks import (
    arguments,
    custom,
    devices,
    effects,
    errors,
    fetch,
    isolation,
    logging,
    mishaps,
    order,
    profiling,
    ranks,
    resume,
    transfer,
)
from conformance.judging.judge import Check
from spec import Hook

_FAMILIES = (
    profiling,
    transfer,
    fetch,
    order,
    arguments,
    logging,
    resume,
    errors,
    isolation,
    effects,
    devices,
    mishaps,
    ranks,
)


@cache
def all_checks(custom_hooks: tuple[Hook, ...] = ()) -> dict[str, Check]:
    """The checks by id, family after family, and then those of each custom hook."""
    checks = [check for family in _FAMILIES for check in family.checks()]
    checks += [check for hook in custom_hooks for check in custom.checks(hook)]
    by_id = {check.id: check for check in checks}
    assert len(by_id) == len(checks), "two checks share an id"
    return by_id
