"""What each watched process leaves behind, and how the records of a job's ranks come together."""

import json
import os
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from conformance.watching.chronicle import PartFigures, PlotPoint, Story
from conformance.watching.judgement import CheckVerdict, FindingLine

_PATIENCE = timedelta(minutes=30)
"""How long the first rank waits for another that is still working, if its own program has succeeded."""
_SHORT_WAIT = timedelta(seconds=10)
_PIECE_BYTES = 2**20
"""The store refuses a value over 8 MiB."""


@dataclass
class ProcessRecord:
    rank: int = 0
    world_size: int = 1
    ranks_on_machine: int = 0
    """0 unless `torchrun` has started them."""
    trainer: tuple[str, str] = ("torch", "")
    work: int = 0
    """Batches, backward passes and updates."""
    is_final: bool = True
    is_stand_in: bool = False
    """Whether it is a fork's that has only run a model. It counts only if no other process has a record."""
    stopped: str = ""
    """Why the watcher has ended the run early, if it has."""
    verdicts: dict[str, CheckVerdict] = field(default_factory=dict)
    shares: dict[str, Any] = field(default_factory=dict)
    profile: dict[str, Any] | None = None
    story: Story = field(default_factory=Story)
    faults: list[str] = field(default_factory=list)

    def as_json(self) -> str:
        return json.dumps(vars(self) | {"story": vars(self.story)})

    @classmethod
    def from_json(cls, text: str | bytes) -> "ProcessRecord":
        record = cls(**json.loads(text))
        record.verdicts = {
            check_id: CheckVerdict(observed, [FindingLine(*line) for line in lines], obstacle, precedence)
            for check_id, (observed, lines, obstacle, precedence) in record.verdicts.items()
        }
        story = record.story = Story(**record.story)  # type: ignore[arg-type]
        story.moments = [PlotPoint(*moment) for moment in story.moments]
        story.parts = [PartFigures(*part) for part in story.parts]
        return record


class Gathered(NamedTuple):
    records: list[ProcessRecord]
    is_reporter: bool = True
    """False on a rank that has handed its records to the first."""
    expects_all_ranks: bool = False


def read_records(folder: Path) -> list[ProcessRecord]:
    records = [ProcessRecord.from_json(path.read_bytes()) for path in sorted(folder.glob("*.json"))]
    return records + [ProcessRecord(faults=[path.read_text(encoding="utf-8")]) for path in folder.glob("*.fault")]


def gather(records: list[ProcessRecord], occasion: int, *, succeeded: bool) -> Gathered:
    """Bring all ranks' records to the first, if `torchrun` has started a watcher for each. They meet in its store."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" or os.environ.get("WORLD_SIZE", "1") == "1":
        return Gathered(records)
    rank = int(os.environ["RANK"])
    prefix = f"hook-conformance/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{occasion}"
    gathered = list(records)
    with suppress(RuntimeError):  # A rank that has died leaves the report incomplete.
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = import_module("torch.distributed").TCPStore(*address, timeout=_SHORT_WAIT)
        if rank:
            _send(store, f"{prefix}/{rank}", records)
        if rank == 0:
            for other in range(1, int(os.environ["WORLD_SIZE"])):
                store.wait([f"{prefix}/{other}"], _PATIENCE if succeeded else _SHORT_WAIT)
                gathered += _receive(store, f"{prefix}/{other}")
    return Gathered(gathered, is_reporter=rank == 0, expects_all_ranks=rank == 0)


def _send(store: Any, key: str, records: list[ProcessRecord]) -> None:
    packed = zlib.compress("\n".join(record.as_json() for record in records).encode())
    starts = range(0, len(packed), _PIECE_BYTES)
    # The count goes first. If a piece is then lost, the first rank gives up after a short wait.
    store.set(key, str(len(starts)))
    for number, start in enumerate(starts):
        store.set(f"{key}/{number}", packed[start : start + _PIECE_BYTES])
    store.wait([f"{key}/{len(starts) - 1}"])  # `set` does not wait for the store, and this process is about to end.


def _receive(store: Any, key: str) -> list[ProcessRecord]:
    pieces = [store.get(f"{key}/{number}") for number in range(int(store.get(key)))]
    return [ProcessRecord.from_json(line) for line in zlib.decompress(b"".join(pieces)).splitlines()]
