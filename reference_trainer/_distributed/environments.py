"""Cluster environments: each tells a process its place in the job, and where the job's ranks meet."""

from __future__ import annotations

import os
import signal
import socket
from abc import ABC, abstractmethod
from typing import TypeGuard

from reference_trainer._base import slurm
from reference_trainer._base.errors import MisconfigurationException

_DEFAULT_PORT = 12910


class ClusterEnvironment(ABC):
    """Subclass this for a launcher that the trainer does not know, and pass an instance in `plugins`."""

    @property
    @abstractmethod
    def creates_processes_externally(self) -> bool:
        """Whether something else starts every rank. If not, the trainer starts them, on one node."""

    @property
    @abstractmethod
    def main_address(self) -> str:
        """The name or address of rank 0's node."""

    @property
    @abstractmethod
    def main_port(self) -> int:
        """Where rank 0 listens for the others."""

    @staticmethod
    @abstractmethod
    def detect() -> bool:
        """Return whether this process runs in such an environment."""

    @abstractmethod
    def world_size(self) -> int:
        """Return the number of ranks on all nodes."""

    @abstractmethod
    def set_world_size(self, size: int) -> None:
        """Be told `devices` times `num_nodes`. An environment that knows the size ignores this."""

    @abstractmethod
    def global_rank(self) -> int:
        """Return this process's number among all ranks."""

    @abstractmethod
    def set_global_rank(self, rank: int) -> None:
        """Be told the rank that follows from `node_rank` and `local_rank`. One that knows the rank ignores this."""

    @abstractmethod
    def local_rank(self) -> int:
        """Return this process's number among the ranks of its node."""

    @abstractmethod
    def node_rank(self) -> int:
        """Return the number of this process's node."""

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:  # noqa: B027 (optional)
        """Raise if the trainer's `devices` and `num_nodes` do not fit the job."""

    def teardown(self) -> None:  # noqa: B027 (optional)
        """Called when an entry point ends."""


class LightningEnvironment(ClusterEnvironment):
    """No scheduler. Pass it to have the trainer ignore SLURM: it then neither takes ranks from it, nor requeues."""

    _port: int | None = None
    _size = 1
    _rank = 0

    @property
    def creates_processes_externally(self) -> bool:
        return "LOCAL_RANK" in os.environ

    @property
    def main_address(self) -> str:
        return os.environ.get("MASTER_ADDR", "127.0.0.1")

    @property
    def main_port(self) -> int:
        if "MASTER_PORT" in os.environ:
            return int(os.environ["MASTER_PORT"])
        if self._port is None:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                self._port = int(probe.getsockname()[1])
        return self._port

    @staticmethod
    def detect() -> bool:
        return True

    def world_size(self) -> int:
        return self._size

    def set_world_size(self, size: int) -> None:
        self._size = size

    def global_rank(self) -> int:
        return self._rank

    def set_global_rank(self, rank: int) -> None:
        self._rank = rank

    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", 0))

    def node_rank(self) -> int:
        return int(os.environ.get("NODE_RANK", os.environ.get("GROUP_RANK", 0)))


class _Launched(ClusterEnvironment):
    """A launcher has started every rank, and has numbered them."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def set_world_size(self, size: int) -> None:
        """The launcher has decided it."""

    def set_global_rank(self, rank: int) -> None:
        """The launcher has decided it."""


class TorchElasticEnvironment(_Launched):
    """The ranks that `torchrun` has started."""

    @property
    def main_address(self) -> str:
        return os.environ.get("MASTER_ADDR", "127.0.0.1")

    @property
    def main_port(self) -> int:
        return int(os.environ.get("MASTER_PORT", _DEFAULT_PORT))

    @staticmethod
    def detect() -> bool:
        return "TORCHELASTIC_RUN_ID" in os.environ

    def world_size(self) -> int:
        return int(os.environ["WORLD_SIZE"])

    def global_rank(self) -> int:
        return int(os.environ["RANK"])

    def local_rank(self) -> int:
        return int(os.environ["LOCAL_RANK"])

    def node_rank(self) -> int:
        return int(os.environ.get("GROUP_RANK", 0))

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        if num_devices * num_nodes != self.world_size():
            raise JobMismatch(
                f"`Trainer(num_nodes={num_nodes}, devices={num_devices})` does not match this job, whose world size is "
                f"{self.world_size()}. Change them, or `--nproc-per-node` and `--nnodes` of `torchrun`."
            )


class SLURMEnvironment(_Launched):
    """A SLURM job, whose ranks are the tasks of `srun`. The trainer detects it, so pass one only for its arguments.

    Args:
        auto_requeue: On `requeue_signal`, save and put the job back into the queue. Resume whenever it starts again.
        requeue_signal: The one in `sbatch --signal`. By default SIGUSR1.
    """

    def __init__(self, auto_requeue: bool = True, requeue_signal: signal.Signals | None = None) -> None:
        super().__init__()
        catchable = [number for number in signal.Signals if number.name not in ("SIGKILL", "SIGSTOP")]
        if requeue_signal is not None and requeue_signal not in catchable:
            raise MisconfigurationException(
                f"`SLURMEnvironment(requeue_signal={requeue_signal!r})` is not valid. Use a signal that a program can "
                "catch, such as `signal.SIGUSR1`."
            )
        self.auto_requeue = auto_requeue
        self.requeue_signal = requeue_signal or getattr(signal, "SIGUSR1", None)

    @property
    def main_address(self) -> str:
        """`MASTER_ADDR`, or else the first node of this step."""
        nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST")
        nodes = nodes or os.environ.get("SLURM_JOB_NODELIST", "127.0.0.1")
        return os.environ.get("MASTER_ADDR") or self.resolve_root_node_address(nodes)

    @property
    def main_port(self) -> int:
        """`MASTER_PORT`, or else one that follows from the job's id. If it is taken, the ranks meet at another."""
        job = os.environ.get("SLURM_JOB_ID", "")
        return slurm.number("MASTER_PORT", default=15000 + int(job) % 10000 if job.isdecimal() else _DEFAULT_PORT)

    @staticmethod
    def detect() -> bool:
        """Return whether this is a task of `srun` or part of a batch job, and no command typed into an allocation."""
        return slurm.is_task() or (slurm.is_in_job() and not slurm.is_interactive())

    @staticmethod
    def job_name() -> str | None:
        return os.environ.get("SLURM_JOB_NAME")

    @staticmethod
    def job_id() -> int | None:
        """Return the job's id, or `None` in an interactive job, whose runs have nothing to do with each other."""
        job = os.environ.get("SLURM_JOB_ID", "")
        return int(job) if job.isdecimal() and not slurm.is_interactive() else None

    @staticmethod
    def resolve_root_node_address(nodes: str) -> str:
        """Return the first name in a list of nodes: `gpu01` for `gpu[01-03,07],x5`."""
        return slurm.first_node(nodes)

    def world_size(self) -> int:
        return slurm.step_size()

    def global_rank(self) -> int:
        return slurm.number("SLURM_PROCID")

    def local_rank(self) -> int:
        return slurm.number("SLURM_LOCALID")

    def node_rank(self) -> int:
        return slurm.number("SLURM_NODEID", default=0)

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        if not self.detect():
            return
        counts = slurm.tasks_on_nodes()
        if len(set(counts)) > 1:
            raise JobMismatch(
                f"The nodes of this job have {counts} tasks, and the trainer needs as many on each. Give SLURM "
                "`--ntasks-per-node` in place of `--ntasks`."
            )
        if (counts[0], len(counts)) != (num_devices, num_nodes):
            raise JobMismatch(
                f"`Trainer(num_nodes={num_nodes}, devices={num_devices})` does not match this job, which SLURM has "
                f"started with `--nodes={len(counts)} --ntasks-per-node={counts[0]}`. Pass `devices={counts[0]}, "
                f"num_nodes={len(counts)}`, or ask SLURM for `--nodes={num_nodes} --ntasks-per-node={num_devices}`. "
                "For tasks that each train on their own, pass `plugins=LightningEnvironment()`."
            )


class JobMismatch(MisconfigurationException, ValueError):
    """`devices` or `num_nodes` is not what the launcher has started."""


def is_environment(given: object) -> TypeGuard[ClusterEnvironment]:
    return _descends_from(given, ClusterEnvironment)


def is_slurm(given: object) -> TypeGuard[SLURMEnvironment]:
    return _descends_from(given, SLURMEnvironment)


def is_torchrun(given: object) -> bool:
    return _descends_from(given, TorchElasticEnvironment)


def is_built_in(given: object) -> bool:
    """Whether it is one of the three classes here, or Lightning's of that name, and no subclass."""
    names = [kind.__name__ for kind in (LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment)]
    return type(given).__name__ in names and type(given).__bases__[0].__name__ not in names


def _descends_from(given: object, kind: type) -> bool:
    """Go by the name, since programs also take these classes from Lightning's Fabric, which keeps its own."""
    return any(base.__name__ == kind.__name__ for base in type(given).__mro__)
