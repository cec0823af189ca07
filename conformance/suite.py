"""Each check as a pytest test. `conformance.pytest_run` runs this file, in one process or under xdist."""

from collections.abc import Callable, Iterator

import pytest

from conformance.adapter import AdapterError
from conformance.checks import all_checks
from conformance.judge import Check, Judge
from conformance.pytest_run import RESULT_PROPERTY, SOURCE, RunOptions
from conformance.report.model import Status
from conformance.sandbox import Sandbox
from spec import Level


@pytest.fixture(scope="session")
def options(pytestconfig: pytest.Config) -> RunOptions:
    return RunOptions.model_validate_json(pytestconfig.getoption("conformance_options"))


@pytest.fixture(scope="session")
def bench(pytestconfig: pytest.Config, options: RunOptions) -> Iterator[Judge]:
    try:
        sandbox = pytestconfig.stash.get(SOURCE, None) or Sandbox(options.target, options.timeout)
    except AdapterError as error:
        pytest.fail(str(error), pytrace=False)
    yield Judge(sandbox)
    sandbox.close()


# No word of this function's name, or of its file's, may be one that a user would give to `-k`.
@pytest.mark.parametrize("check", all_checks().values(), ids=all_checks())
def holds(check: Check, bench: Judge, options: RunOptions, record_property: Callable[[str, object], None]) -> None:
    result, detail = bench.verdict(check)
    record_property(RESULT_PROPERTY, [result.model_dump_json(), detail and detail.model_dump_json()])
    if result.status is Status.UNSUPPORTED:
        pytest.skip(result.message)
    # Only what would fail the run counts for `-x`.
    if result.status is Status.FAIL and (
        check.id in options.excused or not (options.strict or check.level is Level.MUST)
    ):
        pytest.xfail(result.message)
    if result.status is not Status.PASS:
        pytest.fail(result.message, pytrace=False)
