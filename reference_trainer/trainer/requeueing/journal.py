"""What a SLURM job notes about each of its calls of `fit`, `validate` and `test`, for the time after a requeue."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from typing import IO, NotRequired, TypedDict

from reference_trainer._base import slurm
from reference_trainer._base.paths import as_file_name
from reference_trainer._base.rewinding import Mark
from reference_trainer._base.urls import is_url
from reference_trainer._distributed.layout import STARTING_FOLDER
from reference_trainer.trainer.requeueing.identity import Identity


class Run(TypedDict):
    """Where a logger writes: a tracker's run, or a folder."""

    version: int | str
    save_dir: NotRequired[str]
    name: NotRequired[str]


@dataclass
class Entry:
    """One call. An attempt is the time from one start of the job to its end or its next requeue."""

    command: str
    experiment: str
    place: str
    """These three are those of its `Identity`."""
    repeat: int
    """How many calls that are alike in all three came before it in an attempt."""
    is_fit: bool
    attempt: int
    """The latest that has made this call."""
    latest_command: str = ""
    """The command of that attempt."""
    gained_in: int = -1
    """The latest attempt that has got further with it than those before."""
    runs: list[Run | None] = field(default_factory=list)
    """One for each logger."""
    log_starts: list[Mark | None] = field(default_factory=list)
    log_ends: list[Mark | None] = field(default_factory=list)
    """Where each log stood when a signal stopped the call."""
    folders: list[str] = field(default_factory=list)
    """Those of its `ModelCheckpoint`s."""
    checkpoint: str | None = None
    """The file that was saved for the next attempt."""
    batches: int = 0
    epoch: int = 0
    """The trainer's counts at that save."""
    is_finished: bool = False
    has_exited: bool = False
    """Whether its program has come to its end, and so has removed `checkpoint`."""

    @property
    def name(self) -> str:
        return f"{self.command}{self.experiment}{self.place}-{self.repeat}"


def job_label() -> str:
    """Return a text that no other job has, also on another cluster with the same file system."""
    cluster = os.environ.get("SLURM_CLUSTER_NAME")
    return as_file_name(f"slurm-{os.environ['SLURM_JOB_ID']}" + (f"-{cluster}" if cluster else ""))


def absolute(place: str) -> str:
    """Return a spelling that holds in a later attempt, which may work in another folder."""
    return place if is_url(place) else os.path.abspath(place)


class Journal:
    """A file with a line of JSON for each change of an entry. All programs of the job add to it."""

    def __init__(self, root_folder: str) -> None:
        """It lies where the job was submitted, since a program may choose a new `root_folder` at each start."""
        folder = os.environ.get("SLURM_SUBMIT_DIR", "")
        if not os.access(folder, os.W_OK):
            folder = STARTING_FOLDER if is_url(root_folder) else root_folder
        self.path = os.path.abspath(os.path.join(folder, f".{job_label()}.jsonl"))

    def claim(self, identity: Identity, *, is_fit: bool) -> Entry:
        """Return the entry of the call that is about to run: the one from earlier attempts, or else a new one."""
        with self._locked() as file:
            entries = _read(file)
            command = _command_as_first_noted(identity.command, entries)
            entry = Entry(command, identity.experiment, identity.place, 0, is_fit, slurm.restarts())
            while entry.name in entries and entries[entry.name].attempt >= entry.attempt:
                entry.repeat += 1
            entry = entries.get(entry.name) or _only_fit_in_another_place(entry, entries) or entry
            entry.attempt = slurm.restarts()
            entry.latest_command = identity.command
            _append(file, entry)
        return entry

    def note(self, entry: Entry) -> None:
        with self._locked() as file:
            _append(file, entry)

    def entries(self) -> list[Entry]:
        with self._locked() as file:
            return list(_read(file).values())

    @contextmanager
    def _locked(self) -> Iterator[IO[str]]:
        import fcntl  # Windows has none, and no SLURM.

        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        with open(self.path, "a+", encoding="utf-8") as file:
            with suppress(OSError):  # Not every file system has locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            yield file
            file.flush()
            os.fsync(file.fileno())


def _read(file: IO[str]) -> dict[str, Entry]:
    file.seek(0)
    entries = {}
    for line in file:
        with suppress(TypeError, ValueError):  # A kill may have cut it short.
            entry = Entry(**json.loads(line))
            entries[entry.name] = entry
    return entries


def _append(file: IO[str], entry: Entry) -> None:
    file.write("\n" + json.dumps(asdict(entry), default=str))  # The line before may have no end.


def _command_as_first_noted(command: str, entries: dict[str, Entry]) -> str:
    """A batch script may change its command line at each start, as with a random port.

    If the job has only ever run one command, which did not come to its end, the first to run now must be that one.
    """
    for entry in entries.values():
        if entry.attempt == slurm.restarts() and entry.latest_command == command:
            return entry.command
    noted = {entry.command for entry in entries.values()}
    is_open = all(entry.attempt < slurm.restarts() and not entry.has_exited for entry in entries.values())
    return noted.pop() if len(noted) == 1 and is_open else command


def _only_fit_in_another_place(new: Entry, entries: dict[str, Entry]) -> Entry | None:
    """A program may make up its folders at each start. If it has only begun one `fit`, its first must be that one."""
    fits = [entry for entry in entries.values() if entry.is_fit and entry.command == new.command]
    if not new.is_fit or len(fits) != 1:
        return None
    only = fits[0]
    return only if only.attempt < new.attempt and only.experiment == new.experiment and not only.is_finished else None
