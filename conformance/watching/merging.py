"""Makes one report of the records of all of a program's processes."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from conformance.report.findings import FAULT_ID, as_required, details_of
from conformance.results import Part, Report, Result, Status, TrainerName, Training
from conformance.watching.check import Check, RankCheck
from conformance.watching.checks import all_checks
from conformance.watching.checks.work_done import WorkDone
from conformance.watching.chronicle import PlotPoint, Story
from conformance.watching.events import Aspect
from conformance.watching.judgement import MOST_FINDINGS, CheckVerdict, FindingLine, verdict_of
from conformance.watching.records import Gathered, ProcessRecord
from spec import REGISTRY, Level
from spec.profiling.profile import Profile
from spec.profiling.saved import from_json

NOT_FOLLOWED = "Not followed: "
"""How the message of a check starts that is `unsupported` for an obstacle."""
_NO_TORCH = "Nothing was trained or evaluated: no process of the program was seen to use torch's models."
_OTHER_RANKS = (
    "This watcher saw {seen} of the job's {size} ranks. To have them all compared, start it with `torchrun`, or "
    "around the launcher on one machine."
)


class Mark(NamedTuple):
    """Where in the run a check's first finding stands."""

    check_id: str
    line: FindingLine


class MergedRun(NamedTuple):
    report: Report
    profile: Profile
    """Among several ranks, that of the one that keeps the others waiting."""
    rank_profiles: dict[int, Profile]
    moments: Sequence[PlotPoint] = ()
    marks: Sequence[Mark] = ()


def merge(gathered: Gathered, failure: str | None, *, program: str, required: Collection[str] = ()) -> MergedRun:
    """Return the outcome. `failure` says how the program ended, if it did not succeed.

    The checks with the `required` ids fail if they are unsupported.
    """
    records = [record for record in gathered.records if not record.is_stand_in] or gathered.records
    busiest_last = sorted(records, key=lambda record: record.work)
    ranks = dict(sorted({record.rank: record for record in busiest_last if record.world_size > 1}.items()))
    alone = [record for record in reversed(busiest_last) if record.world_size == 1 and record.work]
    judged = [*ranks.values(), *alone] or busiest_last[-1:]
    verdicts = {check: _verdicts(check, judged, ranks) for check in all_checks().values()}
    if not judged and failure is None:
        verdicts[WorkDone] = [(0, CheckVerdict(True, [FindingLine(_NO_TORCH, is_note=False)], ""))]
    results = [_result(check, found) for check, found in verdicts.items()]
    results = [as_required(result) if result.id in required else result for result in results]
    if faults := [fault for record in gathered.records for fault in record.faults]:
        message = f"The watcher itself failed, so its results may be wrong. The run was not affected.\n{faults[0]}"
        results.append(Result(id=FAULT_ID, level=Level.MUST, status=Status.ERROR, message=message))
    is_whole = len(ranks) >= _expected_ranks(gathered, ranks) and all(record.is_final for record in judged)
    if failure is None and not is_whole:
        failure = "Some of the program's processes ended before they had saved all their results."
    name, version = judged[0].trainer if judged else ("no torch", "")
    rank_profiles = {rank: _profile(record) for rank, record in ranks.items()}
    profiles = list(rank_profiles.values()) or [_profile(record) for record in judged[:1]]
    profile = max(profiles, key=_busy_seconds, default=Profile([]))
    stories = [record.story for record in list(ranks.values()) or judged[:1]]
    report = Report(
        spec=REGISTRY.version,
        trainer=TrainerName(name=name, version=version),
        complete=failure is None,
        results=tuple(sorted(results, key=lambda result: result.id)),
        details=details_of(results),
        unfinished=failure,
        program=program,
        stopped=next((record.stopped for record in gathered.records if record.stopped), None),
        training=_training(stories, profile.wall_time) if stories else None,
    )
    marks = [
        Mark(check.id, verdict.lines[0])
        for check, found in verdicts.items()
        for _, verdict in found[:1]
        if verdict.lines
    ]
    return MergedRun(report, profile, rank_profiles, stories[0].moments if stories else (), marks)


def _training(stories: list[Story], seconds: float) -> Training:
    samples = sum(story.samples for story in stories)
    return Training(
        updates=stories[0].updates,
        samples=samples,
        samples_per_second=samples / seconds if samples and seconds else None,
        peak_memory=max(story.peak_memory for story in stories),
        peak_device_memory=max(story.peak_device_memory for story in stories),
        parts=tuple(Part(**part._asdict()) for part in stories[0].parts),
    )


def _expected_ranks(gathered: Gathered, ranks: dict[int, ProcessRecord]) -> int:
    """Return how many ranks are known to have run under this watcher."""
    if not ranks:
        return 0
    if gathered.expects_all_ranks:
        return max(record.world_size for record in ranks.values())
    if "TORCHELASTIC_RUN_ID" in os.environ:  # `torchrun` has started this watcher, and others beside it.
        return 0
    return max(min(record.ranks_on_machine, record.world_size) for record in ranks.values())


def _verdicts(
    check: type[Check], judged: Sequence[ProcessRecord], ranks: dict[int, ProcessRecord]
) -> list[tuple[int, CheckVerdict]]:
    """Return each process's verdict with its rank, and that of the ranks' comparison."""
    verdicts = [(record.rank, record.verdicts[check.id]) for record in judged if check.id in record.verdicts]
    highest = max((verdict.precedence for _, verdict in verdicts), default=0)
    verdicts = [(rank, verdict) for rank, verdict in verdicts if verdict.precedence == highest]
    if issubclass(check, RankCheck) and len(ranks) > 1:
        verdicts.append((0, _compare(check, ranks)))
    size = max((record.world_size for record in ranks.values()), default=0)
    if len(ranks) < size and Aspect.RANKS in check.relies_on:
        verdicts.append((0, CheckVerdict(False, [], _OTHER_RANKS.format(seen=len(ranks), size=size))))
    return verdicts


def _compare(kind: type[RankCheck[Any]], ranks: dict[int, ProcessRecord]) -> CheckVerdict:
    reader: TypeAdapter[Any] = TypeAdapter(kind.share_type)
    shares = {rank: record.shares[kind.id] for rank, record in ranks.items() if kind.id in record.shares}
    check = kind()
    check.compare({rank: reader.validate_python(share) for rank, share in shares.items()})
    return verdict_of(check)


def _result(check: type[Check], verdicts: list[tuple[int, CheckVerdict]]) -> Result:
    lines: dict[str, FindingLine] = {}
    for rank, verdict in verdicts:
        for line in verdict.lines:
            lines.setdefault(line.text, line._replace(text=f"Rank {rank}: {line.text}") if rank else line)
    failures = [line.text for line in lines.values() if not line.is_note][:MOST_FINDINGS]
    notes = [f"Note: {line.text}" for line in lines.values() if line.is_note][:MOST_FINDINGS]
    obstacle = next((verdict.obstacle for _, verdict in verdicts if verdict.obstacle), "")
    told = [line for line in lines.values() if not line.is_note] or lines.values()
    fix = " ".join(dict.fromkeys(line.fix or check.fix for line in told))
    if failures:
        status = Status.FAIL
        message = [*failures, f"Harm: {check.harm}", f"Fix: {fix}"]
    elif obstacle:
        status = Status.UNSUPPORTED
        message = [f"{NOT_FOLLOWED}{obstacle}", *notes]
    elif any(verdict.observed for _, verdict in verdicts):
        status = Status.PASS
        message = [*notes, f"If that is not meant: {fix}"] if notes else []
    else:
        status = Status.UNSUPPORTED
        message = [f"Nothing to observe: it needs {check.needs}."]
    return Result(id=check.id, level=check.level, status=status, message="\n".join(message))


def _busy_seconds(profile: Profile) -> float:
    """Return the time outside the phases in which ranks wait for each other."""
    split = profile.split()
    return profile.wall_time - split["backward"] - split.get("waiting", 0.0) - split.get("sharding", 0.0)


def _profile(record: ProcessRecord) -> Profile:
    if record.profile is None:
        return Profile([])
    return Profile.of(from_json(record.profile, Path("a watched process's profile")))
