"""Judges one mutant, by the scenarios that reach its line."""

import re
from contextlib import closing
from functools import partial
from itertools import islice, zip_longest

from conformance.checks import all_checks
from conformance.execution.sandbox import Sandbox
from conformance.judging.judge import Judge
from conformance.results import Status
from tests.mechanical.survey import TARGET, TIMEOUT, key_of

_INCIDENTAL = re.compile(r"tmp\w{8}|0x\w+|\d{9,}")


def outcome_of(mutation, survey, most_scenarios):
    """Return `caught`, `survived` or `unreached`, and some words on it."""
    places = {(mutation.path, line) for line in mutation.lines}
    read = set().union(*survey.passing.values())
    reaching = {key for key, lines in survey.lines.items() if key in read and not places.isdisjoint(lines)}
    if not reaching:
        return "unreached", "no scenario of a passing check runs the line"
    unjudged = dict(survey.passing)
    with closing(Sandbox(partial(_mutant, mutation), TIMEOUT)) as sandbox:
        source = _Source(sandbox, survey, reaching)
        judge = Judge(source)
        for key in islice(most_different_first(reaching, survey, mutation.path), most_scenarios):
            for check_id in [check_id for check_id, keys in unjudged.items() if key in keys]:
                if len(unjudged[check_id] & reaching - source.ran) > most_scenarios // 4:
                    continue  # It waits until most of its scenarios have run.
                del unjudged[check_id]
                result, _ = judge.verdict(all_checks()[check_id])
                if result.status in (Status.FAIL, Status.ERROR) and _passes_unchanged(check_id):
                    return "caught", f"{check_id}: {result.message[:160]}"
    words = f"{len(source.ran & reaching)} of the {len(reaching)} scenarios that reach the line were run"
    if source.differences:
        return "survived", f"{words}, and {len(source.differences)} left other evidence, as in {source.differences[0]}"
    return "survived", f"{words}, and left the same evidence"


def most_different_first(keys, survey, path):
    """Yield next the scenario that adds the most lines for its time. Lines in the file at `path` count tenfold.

    Once all lines have run, the rest start over.
    """
    common = frozenset.intersection(*(survey.lines[key] for key in keys))
    rare = {key: survey.lines[key] - common for key in sorted(keys)}
    while rare:
        news = dict(rare)
        while news:
            near = {place for place in frozenset().union(*news.values()) if place[0] == path}
            worth = {key: 1 + len(new) + 9 * len(new & near) for key, new in news.items()}
            best = max(news, key=lambda key: worth[key] / (survey.seconds[key] + 0.1))
            yield best
            del rare[best]
            news = {key: left for key, new in news.items() if (left := new - news[best])}


def _mutant(mutation):
    from tests.mechanical.loaded import Mutant  # Only the sandbox's processes import Lightning.

    return Mutant(mutation)


def _passes_unchanged(check_id):
    with closing(Sandbox(TARGET, TIMEOUT)) as sandbox:
        return Judge(sandbox).verdict(all_checks()[check_id])[0].status is Status.PASS


class _Source:
    """Runs the scenarios that reach the mutation, and takes the evidence of the others from the survey."""

    def __init__(self, sandbox, survey, reaching):
        self.capabilities = sandbox.capabilities
        self.run_fresh = sandbox.run_fresh
        self.restart = sandbox.restart
        self.ran = set()
        self.differences = []
        self._sandbox = sandbox
        self._survey = survey
        self._reaching = reaching

    def run(self, scenario):
        key = key_of(scenario)
        if key not in self._survey.lines:
            return self._sandbox.run(scenario)
        if key not in self._reaching:
            return self._survey.ledger(key)
        self.ran.add(key)
        ledger = self._sandbox.run(scenario)
        for old, new in zip_longest(_evidence(self._survey.ledger(key)), _evidence(ledger), fillvalue=""):
            if old != new and (old := _INCIDENTAL.sub("", str(old))) != (new := _INCIDENTAL.sub("", str(new))):
                self.differences.append(f"{scenario.name}: {_from_first_difference(old, new)}")
                break
        return ledger


def _evidence(ledger):
    for rank in ledger.ranks():
        for event in rank:
            if "`srun`" not in event.name:  # That hint depends on what the process has run before.
                yield event.kind.name, event.name, {**event.data, "seconds": 0, "exit": 0, "made_at": 0}
        yield from ({**vars(outcome), "traceback": None} for outcome in rank.outcomes.values())


def _from_first_difference(old, new):
    same = next(place for place, (one, other) in enumerate(zip_longest(old, new)) if one != other)
    start = max(0, same - 40)
    return f"{old[:30]} … `{old[start : same + 60]}` became `{new[start : same + 60]}`"
