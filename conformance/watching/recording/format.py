"""The file that `watch --record` writes, and `diff` reads."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, FailFast, Field, ValidationError, model_validator

from conformance.report.files import UsageError

KIND = "hook-conformance record"
RECORDER = "conformance.watching.recording.recorder:RecordWriter"
SUFFIX = ".updates"
"""That of the file which each process leaves in the watcher's folder."""
MOST_RANKS = 8
MOST_PARTS = 8
FIRST_UPDATES = 512
"""These are all kept. Of the later ones, at most as many are, ever further apart."""


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


class Tensors(_Model):
    """The weights or the gradients of an optimizer's parameters, with one entry for each part of them."""

    digests: Annotated[list[Annotated[str, Field(pattern="^[0-9a-f]{1,16}$")]], FailFast()]
    norms: Annotated[list[float], FailFast()]
    projections: Annotated[list[float], FailFast()]

    @model_validator(mode="after")
    def _same_lengths(self) -> Self:
        if not len(self.digests) == len(self.norms) == len(self.projections):
            raise ValueError("its lists differ in length")
        return self


class RecordedUpdate(_Model):
    number: int = Field(ge=0)
    optimizer: int = Field(ge=0)
    """An index into the rank's `optimizers`."""
    batch: str
    """A digest of what loaders gave. It is empty without one."""
    indices: str
    inputs: str
    """A digest of the first tensor that the model was given."""
    loss: float
    """The sum over the backward passes since the update before."""
    rates: Annotated[list[float], FailFast()]
    gradients: Tensors
    weights: Tensors
    """After the update."""
    history: str
    """A digest of all of this, over all updates so far, including those that are not kept."""


class Optimizer(_Model):
    name: str
    parts: Annotated[list[str], FailFast()]
    """Each names a parameter, or a stretch of them."""
    first_weights: Tensors


class Rank(_Model):
    rank: int = Field(ge=0)
    optimizers: Annotated[list[Optimizer], FailFast()]
    updates: Annotated[list[RecordedUpdate], FailFast()]
    """The last update of the run is always among them."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        numbers = [update.number for update in self.updates]
        if not numbers or numbers[0] != 0 or numbers != sorted(set(numbers)):
            raise ValueError("its updates do not count up from 0")
        if any(update.optimizer >= len(self.optimizers) for update in self.updates):
            raise ValueError("an update names an optimizer that is not listed")
        return self

    @property
    def total(self) -> int:
        return self.updates[-1].number + 1


class RunRecord(_Model):
    kind: Literal["hook-conformance record"]
    format: Literal[1]
    program: str
    trainer: str
    complete: bool
    """False if the program failed, or was ended early."""
    ranks: Annotated[list[Rank], FailFast()]

    def as_text(self) -> str:
        return self.model_dump_json() + "\n"


def collect(folder: Path, *, program: str, trainer: str, complete: bool) -> RunRecord:
    """Return the record of what a program's processes have left. Of several with one rank, the busiest counts."""
    found = [Rank.model_validate_json(path.read_bytes()) for path in folder.glob(f"*{SUFFIX}")]
    by_rank = {rank.rank: rank for rank in sorted(found, key=lambda rank: rank.total)}
    ranks = [by_rank[number] for number in sorted(by_rank)[:MOST_RANKS]]
    return RunRecord(
        kind="hook-conformance record", format=1, program=program, trainer=trainer, complete=complete, ranks=ranks
    )


def is_record(document: Any) -> bool:
    return isinstance(document, dict) and document.get("kind") == KIND


def from_document(document: Any, path: Path) -> RunRecord:
    if not is_record(document):
        raise UsageError(f"{path} is not a record from `watch --record`, and so cannot be compared with one.")
    if "format" in document and document["format"] != 1:
        raise UsageError(f"{path} has record format {document['format']!s:.40}. Upgrade trainer-hookspec to read it.")
    try:
        record = RunRecord.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{path} is a damaged record: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    if not record.ranks:
        raise UsageError(f"{path} holds no update: its program made none, so there is nothing to compare.")
    return record
