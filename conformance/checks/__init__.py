"""Every check of `run`. The one with the id `<family>/<name>` is in the file `<family>.py`.

A family's `checks()` yields its checks. If it has some for each custom hook, `custom_checks(hook)` yields those.

Each file reads in the same order: its scenarios, then `checks()`, which gives each an id, a level and a reason, and
then the functions that judge them. Such a function takes the `Judge` last, and calls its scenario `case`, since
`scenario(...)` builds one. Those named `expect_...` are shared with other families, or with `explore`.
"""

from functools import cache
from importlib import import_module

from conformance.judging.judge import Check
from spec import Hook

FAMILIES = (
    *("profiling", "transfer", "fetch", "order", "arguments", "logging"),
    *("resume", "errors", "isolation", "effects", "devices"),
    *("checkpoints", "stopping", "precision", "metrics", "loaders", "progress", "warnings"),
    *("state", "weights", "monitors", "refusals", "attributes", "console"),
)


@cache
def all_checks(custom_hooks: tuple[Hook, ...] = ()) -> dict[str, Check]:
    """Return the checks by id, family after family, and then those of each custom hook."""
    families = [import_module(f"{__name__}.{name}") for name in FAMILIES]
    checks = [check for family in families for check in family.checks()]
    extensible = [family for family in families if hasattr(family, "custom_checks")]
    checks += [check for hook in custom_hooks for family in extensible for check in family.custom_checks(hook)]
    by_id = {check.id: check for check in checks}
    assert len(by_id) == len(checks), "two checks share an id"
    return by_id
