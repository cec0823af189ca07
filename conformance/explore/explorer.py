"""One exploration, from its seed to its report."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from queue import SimpleQueue

from conformance.explore import scenarios
from conformance.explore.covering import Covering, groups
from conformance.explore.features import CHOICES, Case, completed, label, parse
from conformance.explore.grouping import grouped
from conformance.explore.rulebook import RULES
from conformance.explore.search import Cause, Examination, Findings, Ruling, Verdict, Verdicts
from conformance.judging.judge import Failure, FreshRuns, IsolatingSource, Judge, ScenarioSource
from conformance.results import EXPLORED, UNCONFIRMED, Detail, Exploration, Report, Result, Status, TrainerName
from spec import REGISTRY

DEFAULT_BUDGET = 600
# Cases are examined in rounds, each knowing the causes from the rounds before, so workers do not change the report.
_ROUND = 12
_STATUS = {Ruling.HELD: Status.PASS, Ruling.FAILED: Status.FAIL, Ruling.ERROR: Status.ERROR}


def parse_id(text: str) -> tuple[str, Case] | None:
    """Return the rule and the case that an id names, if it is such an id."""
    rule, _, features = text.removeprefix(EXPLORED).partition(".")
    case = parse(features)
    if text.startswith(EXPLORED) and rule in RULES and case is not None:
        return rule, case
    return None


@dataclass
class Request:
    """What to explore, and when to stop."""

    seed: int = 0
    budget: int = DEFAULT_BUDGET
    """The number of generated scenarios."""
    replays: Sequence[str] = ()
    """Ids to judge first, as they are."""
    selects: Callable[[str], bool] | None = None
    """Whether to judge a rule on a scenario, given its id."""
    stops_at: Callable[[Result], bool] = lambda result: False


class Explorer:
    """Generates scenarios, shares them out among the sources, and collects the causes of their failures."""

    def __init__(self, sources: Sequence[ScenarioSource], request: Request) -> None:
        self._request = request
        self._judge = Judge(sources[0])
        self._workers = len(sources)
        self._idle: SimpleQueue[ScenarioSource] = SimpleQueue()
        for source in sources:
            self._idle.put(source)
        self._verdicts: Verdicts = {}
        self._causes: dict[Cause, None] = {}
        self._unconfirmed: list[Cause] = []
        self._replayed: dict[str, tuple[str, Verdict]] = {}
        self._held: dict[Case, set[str]] = {}
        self._cases: list[Case] = []
        self._covering: Covering | None = None
        self._unfinished: str | None = "The run was interrupted."

    def run(self, progress: Callable[[Sequence[Result], int, int], None]) -> None:
        """Judge the replays, and then the generated cases, round by round.

        `progress` is told the new results, how many scenarios are done, and how many there will be.
        """
        request = self._request
        progress(list(map(self._replay, request.replays)), 0, 0)
        cases = self._generate() if request.budget else []
        pool = ThreadPoolExecutor(self._workers)
        try:
            for start in range(0, len(cases), _ROUND):
                batch = cases[start : start + _ROUND]
                known = list(self._causes)
                found = [self._record(findings) for findings in pool.map(self._examine, batch, [known] * len(batch))]
                self._cases += batch
                results = [result for of_case in found for result in of_case]
                progress(results, len(self._cases), len(cases))
                if any(map(request.stops_at, results)) and len(self._cases) < len(cases):
                    self._unfinished = f"{len(cases) - len(self._cases)} scenarios were not judged: -x stopped the run"
                    return
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        self._unfinished = None

    def _generate(self) -> list[Case]:
        """Return the cases to examine.

        Each feature comes alone first, if the budget is large, since such failures need no shrinking.
        """
        request = self._request
        self._covering = covering = Covering(CHOICES, self._is_possible, request.seed)
        singles = [frozenset[str](), *(completed([name]) for name in covering.names)]
        first = singles if 2 * len(singles) <= request.budget else []
        return [*first, *islice(covering.cases(), request.budget - len(first))]

    def _is_possible(self, case: Case) -> bool:
        """Return whether the adapter declares all that the case's scenarios need."""
        wanted = [scenarios.whole(case)]
        if "resume" in case:
            wanted.append(scenarios.resumed(case, 2))
        if "fault" in case:
            wanted.append(scenarios.faulty(case))
        if case & {"early_end", "stop_in_validation"}:
            wanted.append(scenarios.ended_early(case))
        if "ranks" in case:
            wanted.append(scenarios.on_ranks(wanted[0]))
        if "earlier_call" in case:
            if scenarios.later(case) is None and "earlier_fit" in case:
                return False
            wanted += filter(None, [scenarios.later(case)])
        return not any(map(self._judge.lacks, wanted))

    def _examination(self, source: ScenarioSource, known: Sequence[Cause]) -> Examination:
        return Examination(source, self._judge.capabilities, self._verdicts, known)

    def _examine(self, case: Case, known: Sequence[Cause]) -> Findings:
        """Hold one case to the selected rules, on a source that no other thread is using."""
        selects = self._request.selects
        source = self._idle.get()
        try:
            rules = [rule for rule in RULES if not selects or selects(f"{EXPLORED}{rule}.{label(case)}")]
            return self._examination(source, known).examine(case, rules)
        finally:
            self._idle.put(source)

    def _replay(self, text: str) -> Result:
        """Judge one id as it is, without shrinking, and in fresh processes where the source has them."""
        parsed = parse_id(text)
        source = self._idle.get()
        assert parsed is not None
        rule, case = parsed
        if isinstance(source, IsolatingSource):
            verdict = self._examination(FreshRuns(source), ()).replay(rule, case)
        else:
            verdict = self._examination(source, ()).replay(rule, case)
        self._idle.put(source)
        if self._verdicts[rule, case].ruling is Ruling.HIDDEN:
            verdict = Verdict(Ruling.NOT_JUDGED, Exception(f"Another rule fails first: {verdict.problem}"))
        elif verdict.ruling is Ruling.FAILED:
            self._causes[Cause(rule, case, verdict)] = None
        self._replayed[text] = (rule, verdict)
        return _result(text, rule, verdict)

    def _record(self, findings: Findings) -> list[Result]:
        """Take in what one case showed, and return a result for each cause that is new."""
        for case, rules in findings.held.items():
            self._held.setdefault(case, set()).update(rules)
        self._unconfirmed += findings.unconfirmed
        new = [cause for cause in findings.causes if cause not in self._causes]
        self._causes |= dict.fromkeys(new)
        return [_result(cause.id, cause.rule, cause.verdict) for cause in new if cause.verdict.ruling in _STATUS]

    def report(self) -> Report:
        """Return the report of what has been judged so far."""
        declared = self._judge.capabilities
        request = self._request
        verdicts = {cause.id: (cause.rule, cause.verdict) for cause in self._fewest()} | self._replayed
        results = [_result(text, rule, verdict) for text, (rule, verdict) in verdicts.items()]
        failed = {rule for rule, verdict in verdicts.values() if verdict.ruling is Ruling.FAILED}
        results += self._rules_without_failures(failed)
        for cause in {cause.id: cause for cause in self._unconfirmed if cause.id not in verdicts}.values():
            note = Exception(f"{UNCONFIRMED}{cause.verdict.problem}")
            results.append(_result(cause.id, cause.rule, Verdict(Ruling.HELD, note)))
        details = {
            text: _detail(text, rule, verdict)
            for text, (rule, verdict) in verdicts.items()
            if verdict.ruling in (Ruling.FAILED, Ruling.ERROR)
        }
        return Report(
            spec=REGISTRY.version,
            trainer=TrainerName(name=declared.name, version=declared.version),
            complete=bool(request.budget) and not (self._unfinished or request.selects),
            results=tuple(sorted(results, key=lambda result: result.id)),
            overrides=declared.overrides,
            bridges=declared.bridges,
            conventions=self._judge.conventions(),
            details=grouped(results, dict(sorted(details.items()))),
            unfinished=self._unfinished,
            exploration=self._exploration(),
        )

    def _fewest(self) -> Iterator[Cause]:
        """Yield the causes that no simpler one explains.

        A cause is left out if a part of its features breaks the same rule, or they do on their usual basis.
        """
        for cause in self._causes:
            same = (
                other
                for other in self._causes
                if (other.rule, other.verdict.ruling) == (cause.rule, cause.verdict.ruling)
            )
            simpler = {completed(cause.case - {name}) for name in cause.case} - {cause.case}
            if not any(other.case < cause.case or other.case in simpler for other in same):
                yield cause

    def _rules_without_failures(self, failed: set[str]) -> Iterator[Result]:
        """Yield one result for each rule that never failed: a pass, or unsupported if no case called for it."""
        if not self._cases:
            return
        for name, rule in RULES.items():
            count = sum(name in rules for rules in self._held.values())
            if name in failed or (self._request.selects and not count):
                continue
            if count:
                status = Status.PASS
                message = f"It held in {count} scenarios."
            else:
                status = Status.UNSUPPORTED
                message = "No scenario that the trainer ran calls for it."
            yield Result(id=EXPLORED + name, level=rule.level, status=status, message=message)

    def _exploration(self) -> Exploration | None:
        """Return how many of the pairs and triples were covered, or `None` if nothing was generated."""
        if self._covering is None:
            return None
        # Only a scenario that the trainer got through covers anything.
        ran = [
            case
            for case, rules in self._held.items()
            if rules and self._verdicts["finishes", case].ruling is Ruling.HELD
        ]
        pairs = set(self._covering.pairs)
        triples = set(self._covering.triples())
        return Exploration(
            seed=self._request.seed,
            budget=self._request.budget,
            scenarios=len(self._cases),
            features=len(self._covering.names),
            pairs=(len(pairs & {group for case in self._cases for group in groups(case, 2)}), len(pairs)),
            triples=(len(triples & {group for case in self._cases for group in groups(case, 3)}), len(triples)),
            finished_pairs=len(pairs & {group for case in ran for group in groups(case, 2)}),
            held={"+".join(sorted(case)): " ".join(sorted(rules)) for case, rules in self._held.items() if rules},
        )


def _result(text: str, rule: str, verdict: Verdict) -> Result:
    status = _STATUS.get(verdict.ruling, Status.UNSUPPORTED)
    message = str(verdict.problem or "The rule is not about this scenario." * (status is Status.UNSUPPORTED))
    level = RULES[rule].level_of(parse(text.partition(".")[2]) or frozenset())
    return Result(id=text, level=level, status=status, message=message)


def _detail(text: str, rule: str, verdict: Verdict) -> Detail:
    failure = verdict.problem
    if not isinstance(failure, Failure):
        return Detail(cause=str(failure))
    features = text.partition(".")[2].replace("+", " and ")
    cause = f"With {features}: {failure.cause or RULES[rule].reason}"
    return Detail(cause=cause, traces=failure.traces, traceback=failure.traceback)
