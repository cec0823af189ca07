"""Runs the checks under pytest, and gathers their results from however many workers ran them."""

import os
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import pytest
from pydantic import BaseModel

from conformance.checks import all_checks
from conformance.contract import Feature
from conformance.execution.reach import Measurement, read_reach
from conformance.execution.sandbox import Sandbox
from conformance.judging.judge import Check
from conformance.report.files import UsageError
from conformance.results import Detail, NextFeature, Report, Result, Status, TrainerName
from spec import REGISTRY, Hook

RESULT_PROPERTY = "conformance_result"
SOURCE = pytest.StashKey[Sandbox]()
_HERE = Path(__file__).parent
_FEATURES_SUGGESTED = 3

_OnResult = Callable[[Result, int, int], None]
"""Is told each result, how many there are so far, and how many there will be."""


class RunOptions(BaseModel):
    """What `run` was asked to do. It reaches pytest's workers as JSON."""

    target: str
    timeout: float
    strict: bool = False
    excused: frozenset[str] = frozenset()
    keyword: str = ""
    workers: str = "0"
    exit_first: bool = False
    custom_hooks: tuple[Hook, ...] = ()
    measurement: Measurement | None = None

    @property
    def checks(self) -> dict[str, Check]:
        return all_checks(self.custom_hooks)

    def start_sandbox(self) -> Sandbox:
        return Sandbox(self.target, self.timeout, REGISTRY.extended(*self.custom_hooks), self.measurement)


def pytest_addoption(parser: pytest.Parser) -> None:
    """This module is also a pytest plugin, so that xdist hands the options on to its workers."""
    parser.addoption("--conformance-options")
    parser.addoption("--conformance-ledgers", type=Path)


class _Collector:
    """A pytest plugin that gathers each check's result, and whatever kept pytest from judging them all."""

    def __init__(self, checks: dict[str, Check], sandbox: Sandbox, progress: _OnResult) -> None:
        self._checks = checks
        self.results: dict[str, Result] = {}
        self.details: dict[str, Detail] = {}
        self.conventions: tuple[str, ...] = ()
        self._wanted_features: Counter[str] = Counter()
        self.selected = 0
        self.interrupted = False
        self.trouble = ""
        """The first thing that went wrong in pytest itself, outside any check."""
        self._sandbox = sandbox
        self._progress = progress

    def pytest_configure(self, config: pytest.Config) -> None:
        config.stash[SOURCE] = self._sandbox  # Without workers, the child that described the trainer also runs it.

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.selected = len(session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self.selected = len(ids)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.interrupted = excinfo.type is KeyboardInterrupt  # xdist stops for `-x` with a subclass.
        if isinstance(excinfo.value, pytest.exit.Exception):
            self.note_trouble(excinfo.exconly())

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.note_trouble(excinfo.exconly())

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.note_trouble(report.longreprtext)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, error: object) -> None:
        if error and not self.interrupted and error != "keyboard-interrupt":
            self.note_trouble(f"a worker was lost: {error}")

    def note_trouble(self, text: str) -> None:
        """Keep the last line of the text, unless something has gone wrong before."""
        self.trouble = self.trouble or text.strip().rpartition("\n")[2].removeprefix("E ").strip()

    def next_features(self) -> tuple[NextFeature, ...] | None:
        """Return the undeclared features that would have the most further checks judged."""
        ranked = sorted(self._wanted_features.items(), key=lambda item: (-item[1], item[0]))[:_FEATURES_SUGGESTED]
        return (
            tuple(NextFeature(name=name, meaning=Feature[name].value, checks=count) for name, count in ranked) or None
        )

    def why_unfinished(self, exit_first: bool) -> str | None:
        """Say why some of the selected checks were not judged, if any were not.

        That is decided by counting results, since pytest has ways to end early with any exit status.
        """
        left = self.selected - len(self.results)
        if self.interrupted:
            return "The run was interrupted."
        if left <= 0:
            return None
        cause = self.trouble or ("-x stopped the run" if exit_first else "pytest gave no result for them")
        return f"{left} of the {self.selected} selected checks were not judged: {cause}"

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        check = self._checks[report.nodeid.partition("[")[2].removesuffix("]")]
        sent = dict(report.user_properties).get(RESULT_PROPERTY)
        if check.id in self.results or not (sent or report.failed):
            return
        if isinstance(sent, list):
            sent_result, sent_detail, conventions, wanted_feature = sent  # As `suite.py` lists them.
            self.conventions = tuple(conventions)
            if wanted_feature:
                self._wanted_features[wanted_feature] += 1
            result = Result.model_validate_json(sent_result)
            detail = sent_detail and Detail.model_validate_json(sent_detail)
        else:
            crash = getattr(report.longrepr, "reprcrash", None)
            message = f"The check could not be carried out: {crash.message if crash else report.longrepr}"
            result = Result(id=check.id, level=check.level, status=Status.ERROR, message=message)
            detail = Detail(cause=message)
        self.results[check.id] = result
        if detail:
            self.details[check.id] = detail
        self._progress(result, len(self.results), self.selected)


def run_measured(options: RunOptions, package: str, progress: _OnResult) -> tuple[Report, bool]:
    """As `run_checks`, and add to the report what ran of the named package or, without a name, of the trainer's."""
    with closing(options.start_sandbox()) as sandbox:
        source = sandbox.find_source(package)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        measurement = Measurement(source=source, folder=Path(folder))
        report, interrupted = run_checks(options.model_copy(update={"measurement": measurement}), progress)
        return report.model_copy(update={"coverage": read_reach(measurement)}), interrupted


def run_checks(options: RunOptions, progress: _OnResult) -> tuple[Report, bool]:
    """Run the selected checks. Return the report, and whether Ctrl-C cut the run short."""
    sandbox = options.start_sandbox()
    collector = _Collector(options.checks, sandbox, progress)
    arguments = [
        *(str(_HERE / "suite.py"), "-c", str(_HERE / "pytest.ini"), "--noconftest", "--assert=plain"),
        *("-p", "xdist.plugin", "-p", __name__, "-p", "no:terminal", "-p", "no:cacheprovider", "-p", "no:faulthandler"),
        *("-n", options.workers, f"-k={options.keyword}", f"--conformance-options={options.model_dump_json()}"),
        *(["-x"] if options.exit_first else []),
    ]
    isolation = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
    try:
        with patch.dict(os.environ, isolation), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as ledgers:
            status = pytest.main([*arguments, f"--conformance-ledgers={ledgers}"], plugins=[collector])
    except Exception as error:  # pytest does not catch what goes wrong before or after its session.
        status = pytest.ExitCode.INTERNAL_ERROR
        collector.note_trouble(f"{type(error).__name__}: {error}")
    finally:
        sandbox.close()
    if not collector.results and not collector.interrupted:
        if collector.trouble:
            raise UsageError(f"pytest stopped before any check ran: {collector.trouble}")
        if not options.keyword:
            raise UsageError(f"pytest ended with status {status} before any check ran.")
        problem = "matches no check" if status == pytest.ExitCode.NO_TESTS_COLLECTED else "could not be used"
        raise UsageError(
            f"-k {options.keyword!r} {problem}. Join parts of ids with and, or, not; `list` shows the ids."
        )
    capabilities = sandbox.capabilities
    report = Report(
        spec=REGISTRY.version,
        trainer=TrainerName(name=capabilities.name, version=capabilities.version),
        complete=len(collector.results) == len(options.checks) and not collector.interrupted,
        results=tuple(result for _, result in sorted(collector.results.items())),
        overrides=capabilities.overrides,
        bridges=capabilities.bridges,
        conventions=collector.conventions,
        details=dict(sorted(collector.details.items())),
        next_features=collector.next_features(),
        unfinished=collector.why_unfinished(options.exit_first),
    )
    return report, collector.interrupted
