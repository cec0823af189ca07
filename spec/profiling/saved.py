"""The JSON file of a saved profile."""

import json
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, PlainValidator, ValidationError

from spec import Phase
from spec.files import FileError, Limits, decode, parse_json, read_bytes, write_text
from spec.profiling.record import Clock, Growth, ProfileRecord, Spot, Stall
from spec.profiling.rows import Row

KIND = "trainer-hookspec profile"
FORMAT = 1
LIMITS = Limits(mebibytes=256, values=20_000_000, containers=4_000_000)
_LAST_BUCKET = 2500
_FIGURES = (
    *("path", "calls", "total_time", "self_time", "first_time", "warm_up", "evaluation_time"),
    *("p50", "p95", "histogram"),
)

_Model = TypeVar("_Model", bound=BaseModel)
_Seconds = Annotated[float, Field(ge=0, le=1e12, allow_inf_nan=False, strict=True)]
_Count = Annotated[int, Field(ge=0, lt=2**63, strict=True)]


def _text(value: Any) -> str:
    """Pydantic's `str` refuses some of Python's, such as file names."""
    if not isinstance(value, str):
        raise ValueError("it should be a string")
    return value


_Text = Annotated[str, PlainValidator(_text)]


def _at_most(entries: int) -> BeforeValidator:
    """Pydantic's own limit applies only after it has listed a mistake for each entry."""

    def check(table: Any) -> Any:
        if isinstance(table, dict) and len(table) > entries:
            raise ValueError(f"it has over {entries:,} entries")
        return table

    return BeforeValidator(check)


class _SavedRow(BaseModel):
    path: Annotated[list[Any], Field(min_length=1)]  # Pydantic's `str` refuses some of Python's, such as file names.
    calls: _Count
    total_time: _Seconds
    self_time: _Seconds
    first_time: _Seconds
    warm_up: _Seconds
    evaluation_time: _Seconds = 0.0
    histogram: Annotated[dict[Annotated[int, Field(ge=0, le=_LAST_BUCKET)], _Count], _at_most(_LAST_BUCKET + 1)]


class _SavedStall(BaseModel):
    row: str
    seconds: _Seconds
    stack: Annotated[tuple[str, ...], Field(fail_fast=True)]


class _SavedSpot(BaseModel):
    path: Annotated[tuple[_Text, ...], Field(min_length=1, fail_fast=True)]
    seconds: _Seconds
    samples: _Count
    place: _Text = ""
    function: _Text = ""
    source: _Text = ""
    called_at: _Text = ""
    layer: _Text = ""
    layer_class: _Text = ""


class _SavedGrowth(BaseModel):
    early: _Seconds
    late: _Seconds


class _SavedProfile(BaseModel):
    clock: Clock
    phases: Annotated[dict[str, Phase], _at_most(10_000)] = {}
    stalls: Annotated[list[_SavedStall], Field(fail_fast=True)] = []
    lines: Annotated[dict[str, str], _at_most(10_000)] = {}
    spots: Annotated[list[_SavedSpot], Field(fail_fast=True)] = []
    growth: Annotated[dict[_Text, _SavedGrowth], _at_most(10_000)] = {}
    tree: list[Any]  # Checked row by row, since Pydantic would list the mistakes of millions of rows.


def write_profile(profile: ProfileRecord, path: Path) -> None:
    write_text(path, as_text(profile))


def as_text(profile: ProfileRecord) -> str:
    return json.dumps(as_json(profile), indent=1) + "\n"


def as_json(profile: ProfileRecord) -> dict[str, Any]:
    return {
        "kind": KIND,
        "format": FORMAT,
        "clock": profile.clock,
        "phases": profile.phases,
        "stalls": [stall._asdict() for stall in profile.stalls],
        "lines": profile.lines,
        "spots": [spot._asdict() for spot in profile.spots],
        "growth": {row: growth._asdict() for row, growth in profile.growth.items()},
        "wall_time": profile.wall_time,
        "split": profile.split(),
        "tree": [{name: getattr(row, name) for name in _FIGURES} for row in profile.tree()],
    }


def read_profile(path: Path) -> ProfileRecord:
    return from_json(_read_json(path), path)


def from_json(contents: Any, path: Path) -> ProfileRecord:
    if isinstance(contents, dict) and "traceEvents" in contents:
        raise ValueError(f"{path} is a trace, not a saved profile. Open it in Perfetto, or use `export_json`'s file.")
    if not isinstance(contents, dict) or contents.get("kind") != KIND:
        raise ValueError(f'{path} is not a saved profile: it lacks `"kind": "{KIND}"`.')
    version = contents.get("format")
    if type(version) is not int or version < 1:
        raise ValueError(f"{path} is damaged: its `format` is {version!r:.50}, not a version number.")
    if version > FORMAT:
        raise ValueError(
            f"{path} has profile format {version}, and this release reads up to {FORMAT}. Upgrade trainer-hookspec."
        )
    saved = _validated(_SavedProfile, contents, path)
    rows: dict[tuple[str, ...], Row] = {}
    for index, entry in enumerate(saved.tree):
        row = _validated(_SavedRow, entry, path, "tree", index)
        names = tuple(row.path)
        if not all(isinstance(name, str) for name in names):
            raise ValueError(f"{path} is damaged at `tree.{index}.path`: it should hold strings.")
        if names in rows or (len(names) > 1 and names[:-1] not in rows):
            raise ValueError(f"{path} is damaged at `tree.{index}`: the row is repeated, or lacks the one around it.")
        times = (row.total_time, row.self_time, row.first_time, row.warm_up)
        rows[names] = Row(names, row.calls, *times, row.histogram, row.evaluation_time)
    return ProfileRecord(
        rows.values(),
        saved.clock,
        phases={name: phase.value for name, phase in saved.phases.items()},
        stalls=[Stall(stall.row, stall.seconds, stall.stack) for stall in saved.stalls],
        lines=saved.lines,
        spots=[Spot(**dict(spot)) for spot in saved.spots],
        growth={row: Growth(growth.early, growth.late) for row, growth in saved.growth.items()},
    )


def _validated(model: type[_Model], value: Any, path: Path, *place: str | int) -> _Model:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, (*place, *first["loc"])))
        raise ValueError(f"{path} is damaged at `{where:.100}`: {first['msg']}.") from None


def _read_json(path: Path) -> Any:
    if path.stat().st_size > LIMITS.mebibytes * 2**20:
        raise ValueError(f"{path} is larger than {LIMITS.mebibytes} MiB, the limit for a saved profile.")
    raw = read_bytes(path, LIMITS.mebibytes)
    if not raw.strip():
        raise ValueError(f"{path} is empty.")
    try:
        return parse_json(decode(raw, path), path, LIMITS)
    except FileError as error:
        cause = "is cut short or damaged" if KIND.encode() in raw else "is not a saved profile"
        raise ValueError(f"{path} {cause}: {error}") from None
