"""Starts the job again and again, each time protected, with its own seeds and on the files that it is to find."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from conformance.rehearsing.history import Run
from conformance.rehearsing.isolation.disk import Disk, Protection
from conformance.rehearsing.job import prelude
from conformance.rehearsing.session import Director, Supervisor
from conformance.watching.launching import environment_of
from conformance.watching.settings import Settings
from conformance.watching.startup.imports import PRELUDE_VARIABLE
from conformance.watching.words import counted

OWN_FOLDER = "{dir}"
_AGENT = "conformance.rehearsing.job.agent:Agent"
_NO_TRACKERS = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "NEPTUNE_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "TRACKIO_SPACE_ID": "",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}
_NO_NETWORK = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_SECONDS_BETWEEN_LINES = 10.0


@dataclass(frozen=True)
class Job:
    command: list[str]
    resume: list[str]
    """What a restart adds to the command."""


class Seeds(NamedTuple):
    generators: int
    hashing: int


class RunStarter:
    """Starts each run of a rehearsal, and keeps them all."""

    def __init__(self, job: Job, disk: Disk, shared: Path) -> None:
        self.disk = disk
        self.command = [word.replace(OWN_FOLDER, str(disk.own_folder)) for word in job.command]
        self.resume = [word.replace(OWN_FOLDER, str(disk.own_folder)) for word in job.resume]
        self.runs: list[Run] = []
        self._shared = shared

    def new_seeds(self) -> Seeds:
        """Return seeds that no run has had, as a new process gets them from the system."""
        return Seeds(len(self.runs) + 2, len(self.runs) + 2)

    def run(self, title: str, director: Director, seeds: Seeds, snapshot: Path | None = None) -> Run:
        """Run the job from the start, or restart it on the files of a snapshot."""
        self.disk.reset(snapshot)
        command = self.command if snapshot is None else [*self.command, *self.resume]
        progress = _Progress(f"Run {len(self.runs) + 1}, {title}")
        try:
            run = Supervisor(director, self._shared, progress.show).run(
                command, self._environment(seeds), self.disk.isolate
            )
        finally:
            progress.end()
        self.runs.append(run)
        return run

    def _environment(self, seeds: Seeds) -> dict[str, str]:
        """Return the variables of a run: its seeds, the agent, and those that keep trackers and the network off."""
        disk = self.disk
        settings = Settings(stall_seconds=86_400, announces=False, companions=[_AGENT])
        environment = environment_of(str(self._shared), settings) | _NO_TRACKERS
        environment[PRELUDE_VARIABLE] = prelude.__file__
        environment[prelude.SEED_VARIABLE] = str(seeds.generators)
        mlflow_store = (disk.temporary_folder / "mlruns").as_uri()
        environment["MLFLOW_TRACKING_URI"] = mlflow_store
        environment[prelude.MLFLOW_VARIABLE] = mlflow_store
        environment["PYTHONUNBUFFERED"] = "1"
        if "SLURM_JOB_ID" in environment:  # By this name, trainers leave the real job's requeueing alone.
            environment["SLURM_JOB_NAME"] = "interactive"
        if os.environ.get("PYTHONHASHSEED", "random") == "random":
            environment["PYTHONHASHSEED"] = str(seeds.hashing)
        if disk.protection is not Protection.VIEW:
            environment["TMPDIR"] = str(disk.temporary_folder)
        if disk.has_network:
            return environment
        if disk.protection is not Protection.VIEW:
            return environment | {prelude.OFFLINE_VARIABLE: "1", "HF_HUB_OFFLINE": "1"}
        if "MASTER_ADDR" in environment:
            environment["MASTER_ADDR"] = "127.0.0.1"
        return environment | _NO_NETWORK


class _Progress:
    """One line for each run on standard error. A terminal has it rewritten, and a log gets another now and then."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._began = monotonic()
        self._shown_at = self._began
        self._run = Run()

    def show(self, run: Run) -> None:
        self._run = run
        if monotonic() - self._shown_at > (0.2 if self._is_terminal else _SECONDS_BETWEEN_LINES):
            self._print("" if self._is_terminal else " so far\n")

    def end(self) -> None:
        self._print("\n")

    def _print(self, ending: str) -> None:
        self._shown_at = monotonic()
        work = f"{counted(self._run.updates, 'update')} and {counted(len(self._run.saves), 'save')}"
        counts = f"{work} in {self._shown_at - self._began:.0f} s"
        start = "\r\033[K" if self._is_terminal else ""
        print(f"{start}{self._title}: {counts}", end=ending, file=sys.stderr, flush=True)
