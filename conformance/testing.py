"""Runs the checks inside a user's own pytest suite."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

import pytest

from conformance.adapter import Adapter
from conformance.checks import all_checks
from conformance.judging.judge import Check, Judge
from conformance.report.known_failures import KnownFailures
from conformance.results import Result, Status
from spec import REGISTRY, Level, Registry

__all__ = ["conformance_test"]


def conformance_test(
    adapter: Adapter | type[Adapter] | str,
    *,
    known_failures: str | os.PathLike[str] | None = None,
    strict: bool = False,
    registry: Registry = REGISTRY,
) -> Callable[[Check], None]:
    """Return a test function with one case for each check. Assign it to a name that starts with `test`.

    Args:
        adapter: An adapter, its class, or a target as `--trainer` takes it.
        known_failures: A file of failures to expect. A listed check that passes fails its test.
        strict: Fail on `should` checks too. Otherwise they are expected failures.
        registry: The standard registry, or one with custom hooks.
    """
    checks = all_checks(registry.custom_hooks())
    known = KnownFailures(Path(known_failures), checks) if known_failures else None
    if known:
        known.refuse_unknown_ids()
    excused = known.excused() if known else frozenset()

    @cache
    def judge() -> Judge:
        from conformance.execution.runner import Runner  # Collecting tests need not import torch.

        return Judge(Runner(adapter, registry))

    @pytest.mark.parametrize("check", checks.values(), ids=checks)
    def test(check: Check) -> None:
        result = judge().verdict(check)[0]
        if result.status is Status.PASS and check.id in excused:
            pytest.fail(f"Unexpected pass. Remove {check.id} from {known_failures}.", pytrace=False)
        end_test(result, excused=check.id in excused, strict=strict)

    return test


def end_test(result: Result, *, excused: bool, strict: bool) -> None:
    """Give the running pytest test the outcome that a result calls for."""
    if result.status is Status.UNSUPPORTED:
        pytest.skip(result.message)
    if result.status is Status.FAIL and (excused or not (strict or result.level is Level.MUST)):
        pytest.xfail(result.message)
    if result.status is not Status.PASS:
        pytest.fail(result.message, pytrace=False)
