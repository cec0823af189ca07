"""What each watched process leaves behind, and the one report that is made of all of it."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from conformance.results import Detail, Report, Result, Status, TrainerName
from conformance.rules.replicas import Replica, are_replicas, drift
from conformance.rules.samples import Share, shared_between_ranks
from conformance.watching.catalogue import CHECKS, Finding
from spec import REGISTRY, Level
from spec.profiling.profile import Profile
from spec.profiling.saved import from_json

FAULT_ID = "errors/watcher"
_PATIENCE = {True: timedelta(minutes=30), False: timedelta(seconds=10)}
"""How long the first rank waits for the others' records, by whether its own program succeeded."""


class Record(BaseModel):
    rank: int = 0
    world_size: int = 1
    trainer: tuple[str, str] = ("torch", "")
    work: int = 0
    """Batches, backward passes and updates."""
    is_final: bool = True
    findings: dict[str, list[Finding]] = {}
    profile: dict[str, Any] | None = None
    shares: list[Share] = []
    replicas: list[Replica] = []
    faults: list[str] = []

    def as_json(self) -> str:
        """Pydantic's own JSON has no place for a weight that is NaN, or a file name that is not Unicode."""
        return json.dumps(self.model_dump())


class Outcome(NamedTuple):
    report: Report
    profile: Profile
    """Among several ranks, that of the one that keeps the others waiting."""
    rank_profiles: list[Profile]


def read_records(folder: Path) -> list[Record]:
    records = [Record(**json.loads(path.read_bytes())) for path in sorted(folder.glob("*.json"))]
    return records + [Record(faults=[path.read_text(encoding="utf-8")]) for path in folder.glob("*.fault")]


def torchrun_rank() -> int | None:
    """This process's rank, if `torchrun` has started the watcher itself once for each rank."""
    return int(os.environ["RANK"]) if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" else None


def gather(records: list[Record], occasion: int, *, succeeded: bool) -> list[Record] | None:
    """Every rank's records on the first rank, and `None` on the others. They meet in the launcher's own store."""
    rank, size = torchrun_rank(), int(os.environ.get("WORLD_SIZE", 1))
    if rank is None or size == 1:
        return records
    distributed = import_module("torch.distributed")
    prefix = f"hook-conformance/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{occasion}"
    with suppress(RuntimeError):  # A rank that has died leaves the report incomplete.
        store = distributed.TCPStore(
            os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=_PATIENCE[False]
        )
        if rank:
            store.set(f"{prefix}/{rank}", json.dumps([each.model_dump() for each in records]))
        for other in range(1, size) if rank == 0 else ():
            store.wait([f"{prefix}/{other}"], _PATIENCE[succeeded])
            records = records + [Record(**each) for each in json.loads(store.get(f"{prefix}/{other}"))]
    return None if rank else records


def merge(records: Sequence[Record], failure: str | None) -> Outcome:
    """`failure` says how the program ended, if it did not succeed."""
    faults = list(dict.fromkeys(fault for record in records for fault in record.faults))
    busiest_last = sorted(records, key=lambda record: record.work)
    ranks = dict(sorted({each.rank: each for each in busiest_last if each.world_size > 1}.items()))
    judged = list(ranks.values()) + [each for each in reversed(busiest_last) if each.world_size == 1 and each.work]
    judged = judged or busiest_last[-1:]
    findings: defaultdict[str, dict[str, Finding]] = defaultdict(dict)
    for record in judged:
        for id, found in record.findings.items():
            known = findings[id]
            for each in found:
                whose = f"Rank {record.rank}: " if record.rank else ""
                known.setdefault(each.text, Finding(text=whose + each.text, is_note=each.is_note))
    for id, found in _across(ranks).items():
        findings[id].update({each.text: each for each in found})
    results = [_result(id, list(findings[id].values()) if id in findings else None) for id in CHECKS]
    if faults:
        message = f"The watcher itself failed, so its results may be wrong. The run was not affected.\n{faults[0]}"
        results.append(Result(id=FAULT_ID, level=Level.MUST, status=Status.ERROR, message=message))
    missing = ranks and len(ranks) < max(each.world_size for each in ranks.values())
    if failure is None and (missing or not all(each.is_final for each in judged)):
        failure = "Some of the program's processes ended before they had saved all their results."
    name, version = judged[0].trainer if judged else ("no torch", "")
    report = Report(
        spec=REGISTRY.version,
        trainer=TrainerName(name=name, version=version),
        complete=failure is None,
        results=tuple(sorted(results, key=lambda result: result.id)),
        details={
            each.id: Detail(cause=each.message.partition("\n")[0])
            for each in results
            if each.status in (Status.FAIL, Status.ERROR)
        },
        unfinished=failure,
    )
    profiles = [_profile(each) for each in (ranks.values() if ranks else judged[:1])]
    return Outcome(report, max(profiles, key=_busy, default=Profile([])), profiles if ranks else [])


def _busy(profile: Profile) -> float:
    """Ranks wait for each other inside the backward pass."""
    split = profile.split()
    return profile.wall_time - split["backward"] - split.get("waiting", 0.0)


def _profile(record: Record) -> Profile:
    if record.profile is None:
        return Profile([])
    read = from_json(record.profile, Path("a watched process's profile"))
    return Profile(read.tree(), read.clock, phases=read.phases, stalls=read.stalls, lines=read.lines)


def _across(ranks: dict[int, Record]) -> dict[str, list[Finding]]:
    trained = {rank: each for rank, each in ranks.items() if each.replicas}
    first = next(iter(trained.values()), None)
    replicas = {
        rank: each for rank, each in trained.items() if first and are_replicas(first.replicas[0], each.replicas[0])
    }
    if len(replicas) < 2:
        return {}
    found = {}
    if all(any(each.replicas[0].history[0].values) for each in replicas.values()):  # Sharded weights are not read.
        found["effects/replicas_equal"] = drift({rank: each.replicas for rank, each in replicas.items()})
    if all(any(share.fingerprints for share in each.shares) for each in replicas.values()):
        found["fetch/samples_once"] = shared_between_ranks({rank: each.shares for rank, each in replicas.items()})
    return {id: list(map(Finding.of, violations)) for id, violations in found.items()}


def _result(id: str, findings: list[Finding] | None) -> Result:
    check = CHECKS[id]
    faults = [each.text for each in findings or () if not each.is_note]
    notes = [f"Note: {each.text}" for each in findings or () if each.is_note]
    if findings is None:
        status, lines = Status.UNSUPPORTED, [f"Nothing to observe: it needs {check.needs}."]
    elif faults:
        status, lines = Status.FAIL, [*faults[:5], f"Harm: {check.harm}", f"Fix: {check.fix}"]
    else:
        status, lines = Status.PASS, notes[:5]
    return Result(id=id, level=check.level, status=status, message="\n".join(lines))
