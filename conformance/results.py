"""Each check's result, and the report that holds them, which is also the JSON format."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, FailFast, Field, field_validator

from spec import Level

# Validation stops at the first mistake, since a million of them would exhaust memory.
_Texts = Annotated[tuple[str, ...], FailFast()]

EXPLORED = "explore/"
"""How the id of each result of `explore` starts."""
UNCONFIRMED = "Note: It held in a fresh process, after it had failed in one that had run other scenarios. "
"""How the message of such a pass starts."""


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True)


class Status(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    KNOWN = "known"
    UNSUPPORTED = "unsupported"
    ERROR = "error"


class Result(_Model):
    id: str
    level: Level
    status: Status
    message: str

    @property
    def family(self) -> str:
        return self.id.partition("/")[0]

    @property
    def has_note(self) -> bool:
        """Whether a check of a user's program has passed, and saw something that may be amiss."""
        return self.status is Status.PASS and self.message.startswith("Note: ")

    @property
    def failed(self) -> bool:
        """Whether the check failed, excused or not."""
        return self.status in (Status.FAIL, Status.KNOWN)


class Traces(_Model):
    expected: _Texts
    observed: _Texts
    first_difference: int


class Detail(_Model):
    """More about a result that is not a pass."""

    cause: str
    traces: Traces | None = None
    traceback: str | None = None
    """Where the trainer raised, if that is the failure."""
    group: str | None = None
    """What it shares with the failures that look like the same defect, where that is not its `cause`."""


class TrainerName(_Model):
    name: str
    version: str

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


class Exploration(_Model):
    """What `explore` covered. A pair of numbers is how many were covered, and how many there are."""

    seed: int
    budget: int
    scenarios: int
    features: int
    pairs: tuple[int, int]
    triples: tuple[int, int]
    finished_pairs: int
    """The pairs in scenarios that the trainer neither declined nor crashed on."""
    held: dict[str, str] = {}
    """For the features of each scenario, joined by `+`, the names of the rules that held."""

    def __str__(self) -> str:
        return (
            f"Seed {self.seed}: {self.scenarios} scenarios of {self.features} features covered {self.pairs[0]:,} of "
            f"{self.pairs[1]:,} pairs ({self.finished_pairs:,} in runs that finished), and {self.triples[0]:,} of "
            f"{self.triples[1]:,} triples."
        )


class Part(_Model):
    """How many values of one part of a model have had each fate."""

    name: str
    trained: int
    frozen: int
    unused: int
    stuck: int


class Training(_Model):
    """What a watched program has done. Among several ranks, the samples are those of all, and the rest is one's."""

    updates: int
    samples: int
    samples_per_second: float | None = None
    peak_memory: int
    """In bytes, like the next."""
    peak_device_memory: int
    parts: Annotated[tuple[Part, ...], FailFast()]


class FileReach(_Model):
    """How many of the statements in one file's functions have run."""

    path: str
    statements: int
    executed: int
    unreached: _Texts
    """The functions of which nothing ran."""
    missed_lines: Annotated[tuple[int, ...], FailFast()]
    """The statements that did not run in the other functions."""

    @property
    def folder(self) -> str:
        return self.path.rpartition("/")[0] or self.path


class FolderReach(_Model):
    """The sums for the files of one folder, without its subfolders."""

    path: str
    statements: int
    executed: int

    @classmethod
    def of(cls, path: str, files: Sequence[FileReach]) -> Self:
        statements = sum(file.statements for file in files)
        return cls(path=path, statements=statements, executed=sum(file.executed for file in files))


class Reach(_Model):
    """What the scenarios have executed of the trainer's code."""

    folders: Annotated[tuple[FolderReach, ...], FailFast()]
    files: Annotated[tuple[FileReach, ...], FailFast()]

    @classmethod
    def of(cls, files: Sequence[FileReach]) -> Self:
        by_folder: dict[str, list[FileReach]] = defaultdict(list)
        for file in files:
            by_folder[file.folder].append(file)
        folders = tuple(FolderReach.of(path, by_folder[path]) for path in sorted(by_folder))
        return cls(folders=folders, files=tuple(files))


class NextFeature(_Model):
    """A feature that the adapter does not declare, and how many checks lack nothing else."""

    name: str
    meaning: str
    checks: int

    def __str__(self) -> str:
        return f"Feature.{self.name} ({self.meaning}): up to {self.checks} more"


class Cause(NamedTuple):
    """Failures that look like one defect."""

    sentence: str
    results: list[Result]
    """The one with the smallest scenario is first."""


class Report(_Model):
    format: Literal[1] = 1
    spec: str
    trainer: TrainerName
    complete: bool
    results: Annotated[tuple[Result, ...], FailFast()]
    overrides: _Texts = ()
    bridges: _Texts = ()
    conventions: _Texts = ()
    """Those that the suite worked out, where they are not the default."""
    details: dict[str, Detail] = {}
    known_failure_problems: _Texts = ()
    unfinished: str | None = None
    """Why the run ended before it had judged every check that it selected, if it did."""

    next_features: Annotated[tuple[NextFeature, ...], Field(fail_fast=True)] | None = None
    coverage: Reach | None = None
    exploration: Exploration | None = None
    program: str | None = None
    """The user's program, if that was judged and not a trainer."""
    stopped: str | None = None
    """Why that program was ended early on request, if it was."""
    training: Training | None = None

    @field_validator("details", mode="before")
    @classmethod
    def _one_by_one(cls, details: Any) -> Any:
        """Validate the details one at a time, so that the first mistake ends it."""
        return (
            {id: Detail.model_validate(detail) for id, detail in details.items()} if type(details) is dict else details
        )

    def count(self) -> Counter[Status]:
        return Counter(result.status for result in self.results)

    def causes(self) -> list[Cause]:
        """Return the failures, grouped by cause, in the order in which to read them.

        That is errors, then `must` failures, then `should` ones. Among those, crashes, and then what fails most checks.
        """
        failures = [result for result in self.results if result.status in (Status.FAIL, Status.ERROR)]
        details = {result.id: self.details.get(result.id) or Detail(cause=result.message) for result in failures}
        groups: dict[tuple[bool, bool, str], list[Result]] = defaultdict(list)
        for result in failures:
            detail = details[result.id]
            key = (result.status is Status.FAIL, result.level is Level.SHOULD, detail.group or detail.cause)
            groups[key].append(result)

        def size(result: Result) -> tuple[bool, int, int]:
            scenario = result.message.rpartition(" Scenario ")[2]
            return not details[result.id].traceback, result.id.count("+"), len(scenario)

        def rank(key: tuple[bool, bool, str]) -> tuple[int, ...]:
            is_no_crash, features, _ = min(map(size, groups[key]))
            return *key[:2], is_no_crash, -len(groups[key]), features

        ordered = (sorted(groups[key], key=size) for key in sorted(groups, key=rank))
        return [Cause(details[results[0].id].cause, results) for results in ordered]

    def extent(self) -> str:
        """Say how much was judged, so that a trainer that supports little does not read as conformant."""
        counts = self.count()
        judged = counts.total() - counts[Status.UNSUPPORTED] - counts[Status.ERROR]
        return f"{judged} of {counts.total()} checks judged{'' if self.complete else '; not all checks ran'}"

    def adapter_notes(self) -> list[str]:
        """Return lines on what the adapter overrides and bridges, and on the conventions that were seen."""
        notes = [*(f"Overridden: {text}" for text in self.overrides), *(f"Bridged: {text}" for text in self.bridges)]
        starts = range(0, len(self.conventions), 4)
        return notes + [f"Conventions seen: {', '.join(self.conventions[start : start + 4])}" for start in starts]

    def unconfirmed(self) -> str:
        """Return a sentence on the failures that a fresh process did not show, or nothing if there were none."""
        ids = [result.id for result in self.results if result.message.startswith(UNCONFIRMED)]
        if not ids:
            return ""
        named = ", ".join(ids[:3]) + f" and {len(ids) - 3} more" * (len(ids) > 3)
        return (
            f"Passed only in a fresh process: {named}. "
            "The trainer or its adapter keeps state from one run to the next, or does not always behave the same."
        )

    def verdict(self, *, strict: bool) -> str:
        """Return `ERROR`, `FAILED`, `UNFINISHED` or `PASSED`. If `strict`, a `should` fails the run too."""
        if self.count()[Status.ERROR]:
            return "ERROR"
        failed = [
            result for result in self.results if result.status is Status.FAIL and (strict or result.level is Level.MUST)
        ]
        if failed or self.known_failure_problems:
            return "FAILED"
        return "UNFINISHED" if self.unfinished else "PASSED"

    def exit_status(self, *, strict: bool) -> int:
        return {"PASSED": 0, "FAILED": 1}.get(self.verdict(strict=strict), 2)
