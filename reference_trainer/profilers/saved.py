"""The JSON file of a saved profile."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from reference_trainer.profilers.profile import Clock, Profile
from reference_trainer.profilers.rows import Row

KIND = "trainer-hookspec profile"
FORMAT = 1
MOST_BYTES = 256 * 2**20

_Seconds = Annotated[float, Field(ge=0, le=1e12, allow_inf_nan=False, strict=True)]
_Count = Annotated[int, Field(ge=0, lt=2**63, strict=True)]


class _SavedRow(BaseModel):
    path: Annotated[list[Any], Field(min_length=1)]  # Pydantic's `str` refuses some of Python's, such as file names.
    calls: _Count
    total_time: _Seconds
    self_time: _Seconds
    first_time: _Seconds
    warm_up: _Seconds
    histogram: dict[Annotated[int, Field(ge=0, le=2500)], _Count]


class _SavedProfile(BaseModel):
    clock: Clock
    tree: list[_SavedRow]


def write_profile(profile: Profile, path: Path) -> None:
    contents = {
        "kind": KIND,
        "format": FORMAT,
        "clock": profile.clock,
        "wall_time": profile.wall_time,
        "split": profile.split(),
        "tree": [_as_saved(row) for row in profile.tree()],
    }
    path.write_text(json.dumps(contents, indent=1) + "\n", encoding="utf-8")


def _as_saved(row: Row) -> dict[str, Any]:
    figures = ("path", "calls", "total_time", "self_time", "first_time", "warm_up", "p50", "p95")
    return {name: getattr(row, name) for name in figures} | {"histogram": dict(sorted(row._histogram.items()))}


def read_profile(path: Path) -> Profile:
    contents = _read_json(path)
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
    try:
        saved = _SavedProfile.model_validate(contents)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{path} is damaged at `{'.'.join(map(str, first['loc']))}`: {first['msg']}.") from None
    rows: dict[tuple[str, ...], Row] = {}
    for index, row in enumerate(saved.tree):
        names = tuple(row.path)
        if not all(isinstance(name, str) for name in names):
            raise ValueError(f"{path} is damaged at `tree.{index}.path`: it should hold strings.")
        if names in rows or (len(names) > 1 and names[:-1] not in rows):
            raise ValueError(f"{path} is damaged at `tree.{index}`: the row is repeated, or lacks the one around it.")
        rows[names] = Row(names, row.calls, row.total_time, row.self_time, row.first_time, row.warm_up, row.histogram)
    return Profile(rows.values(), saved.clock)


def _read_json(path: Path) -> Any:
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"{path} is larger than {MOST_BYTES // 2**20} MiB, the limit for a saved profile.")
    data = path.read_bytes()
    if not data.strip():
        raise ValueError(f"{path} is empty.")
    try:
        return json.loads(data)  # From bytes, it detects UTF-16 and a byte order mark.
    except (ValueError, RecursionError) as error:
        cause = "is cut short or damaged" if KIND.encode() in data else "is not a saved profile"
        raise ValueError(f"{path} {cause}: it cannot be read as JSON ({error}).") from None
