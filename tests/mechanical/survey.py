"""Runs the checks on the unchanged Lightning, and notes which lines each scenario executes."""

import hashlib
import pickle
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from conformance.checks import all_checks
from conformance.execution.reach import Measurement
from conformance.execution.sandbox import Sandbox
from conformance.judging.judge import Judge
from conformance.results import Status

TARGET = "pytorch-lightning"
TIMEOUT = 60.0


def key_of(scenario):
    """Return a name that stays when the scenario is renamed, or when scenarios get a new field."""
    return hashlib.sha256(str(scenario).removeprefix(scenario.name).encode()).hexdigest()[:24]


@dataclass
class Survey:
    """It only says where to look. A stale one can lose a catch, and cannot make one up."""

    folder: Path
    passing: dict[str, set[str]] = field(default_factory=dict)
    """The scenarios that each passing check reads."""
    lines: dict[str, frozenset[tuple[str, int]]] = field(default_factory=dict)
    """What each scenario executes."""
    seconds: dict[str, float] = field(default_factory=dict)

    def ledger_path(self, key):
        return self.folder / "ledgers" / key

    def ledger(self, key):
        return pickle.loads(self.ledger_path(key).read_bytes())


class _NotingJudge(Judge):
    """Notes which scenarios a check asks for."""

    def __init__(self, source):
        self.asked = set()
        super().__init__(source)

    def attempt(self, scenario):
        self.asked.add(key_of(scenario))
        return super().attempt(scenario)


class _Source:
    """Runs only the scenarios that the survey lacks."""

    def __init__(self, sandbox, survey):
        self.capabilities = sandbox.capabilities
        self.keys_by_context = {}
        self._sandbox = sandbox
        self._survey = survey

    def run(self, scenario):
        key = key_of(scenario)
        if key in self._survey.seconds:
            return self._survey.ledger(key)
        started = time.monotonic()
        ledger = self._sandbox.run(scenario)
        self._survey.seconds[key] = time.monotonic() - started
        self._survey.ledger_path(key).write_bytes(pickle.dumps(ledger))
        self.keys_by_context[Measurement.context_of(scenario)] = key
        return ledger


def survey_of(package, folder, again=()):
    """Bring the survey in `folder` up to date. The scenarios of the checks in `again` count as new."""
    saved = folder / "survey.pickle"
    survey = pickle.loads(saved.read_bytes()) if saved.exists() else Survey(folder)
    survey.folder = folder
    (folder / "ledgers").mkdir(parents=True, exist_ok=True)
    for key in set().union(*(survey.passing.get(check_id, ()) for check_id in again)):
        survey.seconds.pop(key, None)
    with tempfile.TemporaryDirectory() as scratch:
        measurement = Measurement(source=package, folder=Path(scratch), by_scenario=True)
        with closing(Sandbox(TARGET, TIMEOUT, measurement=measurement)) as sandbox:
            source = _Source(sandbox, survey)
            survey.passing = dict(_passing_checks(source))
        if source.keys_by_context:
            survey.lines |= _lines_by_scenario(measurement, source.keys_by_context)
    saved.write_bytes(pickle.dumps(survey))
    return survey


def _passing_checks(source):
    judge = _NotingJudge(source)
    for check in all_checks().values():
        judge.asked = set()
        if judge.verdict(check)[0].status is Status.PASS:
            yield check.id, judge.asked


def _lines_by_scenario(measurement, keys_by_context):
    data = measurement.combined().get_data()
    lines = defaultdict(set)
    for file in data.measured_files():
        path = Path(file).relative_to(measurement.source).as_posix()
        for line, contexts in data.contexts_by_lineno(file).items():
            place = (path, line)
            for context in keys_by_context.keys() & contexts:
                lines[keys_by_context[context]].add(place)
    return {key: frozenset(each) for key, each in lines.items()}
