"""How many processes a job has, and which of them this one is."""

from __future__ import annotations

import os
from typing import NamedTuple

from reference_trainer._base import slurm
from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.rank_zero import set_rank
from reference_trainer._distributed.environments import (
    ClusterEnvironment,
    JobMismatch,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
    is_built_in,
    is_slurm,
    is_torchrun,
)

try:
    STARTING_FOLDER = os.getcwd()
    """The command line's paths are relative to this, wherever the script goes before `fit`."""
except FileNotFoundError:
    STARTING_FOLDER = "."
STARTED_BY_TRAINER = "REFERENCE_TRAINER_LAUNCHED"
"""A variable that is set in all ranks of a job whose first rank has started the others."""


class Layout(NamedTuple):
    """This process's place in its job."""

    rank: int
    local_rank: int
    devices: int
    """On each node."""
    nodes: int
    cluster: ClusterEnvironment | None = None
    """Says where the ranks meet. Without one, `torchrun`'s variables do, or this process starts the others."""

    @property
    def size(self) -> int:
        return self.devices * self.nodes

    @property
    def node_rank(self) -> int:
        """SLURM can deal the ranks out to the nodes in turn."""
        return self.rank // self.devices if self.cluster is None else self.cluster.node_rank()


class Shape(NamedTuple):
    """How many processes a launcher has started."""

    devices: int
    """On each node."""
    size: int


def choose_environment(given: ClusterEnvironment | None) -> ClusterEnvironment:
    """Return the user's environment, or else the one that this process is found to run in."""
    if given is None:
        kinds = (TorchElasticEnvironment, SLURMEnvironment, LightningEnvironment)
        given = next(kind for kind in kinds if kind.detect())()
    if slurm.is_task() and not (is_slurm(given) or "RANK" in os.environ or given.creates_processes_externally):
        set_rank(0)  # At import, this task's number was taken for its rank.
    return given


def launched_as(environment: ClusterEnvironment | None = None, nodes: int = 1) -> Shape | None:
    """Return what a launcher has started, or `None` if that is left to the trainer."""
    environment = choose_environment(environment)
    if not _gives_ranks(environment):
        launched = torchrun_layout()
        return None if launched is None else Shape(launched.devices, launched.size)
    size = environment.world_size()
    if is_slurm(environment) and size == slurm.step_size():
        return Shape(slurm.tasks_on_nodes()[0], size)
    return Shape(max(size // nodes, 1), size) if size > 1 else None  # It may be waiting to be told the size.


def is_one_of_several(environment: ClusterEnvironment) -> bool:
    """Whether this is a task of `srun` that has others beside it."""
    return is_slurm(environment) and _gives_ranks(environment) and environment.world_size() > 1


def find_layout(devices: int, nodes: int, environment: ClusterEnvironment | None = None) -> Layout:
    """This process's place in a job of that shape. Without a launcher, it is the first, and will start the others."""
    environment = choose_environment(environment)
    if _gives_ranks(environment):
        return _from_cluster(environment, devices, nodes)
    layout = _from_variables(devices, nodes)
    environment.set_world_size(layout.size)
    environment.set_global_rank(layout.rank)
    return layout


def _gives_ranks(environment: ClusterEnvironment) -> bool:
    """Whether to ask it for this process's place. `torchrun` may run inside SLURM, and then has the last word."""
    if "LOCAL_WORLD_SIZE" in os.environ and (is_built_in(environment) or is_slurm(environment)):
        return False
    if is_slurm(environment):
        # A lone task that nobody has asked to be one rank is only a way of getting onto a node.
        is_counted = "SLURM_NTASKS_PER_NODE" in os.environ and not slurm.is_interactive()
        return slurm.is_task() and (environment.world_size() > 1 or is_counted)
    if is_torchrun(environment) and is_built_in(environment):
        return {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys()
    if is_built_in(environment):  # Ranks that were started by hand, as Lightning describes it.
        return {"LOCAL_RANK", "NODE_RANK"} <= os.environ.keys()
    # A rank that the trainer has started has `LOCAL_RANK` too, and must meet rank 0 where that waits.
    return environment.creates_processes_externally and STARTED_BY_TRAINER not in os.environ


def _from_cluster(environment: ClusterEnvironment, devices: int, nodes: int) -> Layout:
    """Ask the environment for this process's place, and refuse one that does not fit the trainer's arguments."""
    environment.set_world_size(devices * nodes)
    environment.set_global_rank(environment.node_rank() * devices + environment.local_rank())
    environment.validate_settings(num_devices=devices, num_nodes=nodes)
    layout = Layout(environment.global_rank(), environment.local_rank(), devices, nodes, environment)
    size = environment.world_size()
    if size != layout.size or not (0 <= layout.rank < size and 0 <= layout.local_rank < devices):
        raise JobMismatch(
            f"`Trainer(num_nodes={nodes}, devices={devices})` does not match this job. `{type(environment).__name__}` "
            f"says that this process is rank {layout.rank} of {size}, and {layout.local_rank} on its node."
        )
    return layout


def _from_variables(devices: int, nodes: int) -> Layout:
    """Read this process's place from `torchrun`'s variables. Without them, it is the first rank on one node."""
    asked = f"`Trainer(num_nodes={nodes}, devices={devices})`"
    launched = torchrun_layout()
    if launched is not None and (launched.devices, launched.nodes) != (devices, nodes):
        raise JobMismatch(
            f"{asked} does not match this job. Pass `devices={launched.devices}, num_nodes={launched.nodes}`, "
            "or change `--nproc-per-node` and `--nnodes` of `torchrun`."
        )
    if launched is None and nodes > 1:
        raise JobMismatch(
            f"{asked} needs a launcher. Use `srun --nodes={nodes} --ntasks-per-node={devices}` under SLURM, or "
            f"`torchrun --nnodes={nodes}` on each node."
        )
    return launched or Layout(0, 0, devices, 1)


def torchrun_layout() -> Layout | None:
    """What `torchrun`'s variables say, or `None` if no launcher started this process."""
    # Batch scripts export `WORLD_SIZE` for their steps, also where the program then runs without `srun`.
    if "LOCAL_RANK" not in os.environ and (os.environ.get("WORLD_SIZE", "1") == "1" or slurm.is_in_job()):
        return None
    names = ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE")
    if unusable := [name for name in names if not os.environ.get(name, "").isdecimal()]:
        raise MisconfigurationException(
            f"The environment describes a job of several processes, but has no number for {', '.join(unusable)}. "
            "Start the job with `torchrun`, or unset WORLD_SIZE and LOCAL_RANK."
        )
    rank, local_rank, devices, size = (int(os.environ[name]) for name in names)
    if not (local_rank < devices and rank < size) or size % devices:
        raise MisconfigurationException(
            f"This process is rank {rank} of {size}, and {local_rank} of {devices} on its node. "
            "Give every node the same `--nproc-per-node`."
        )
    return Layout(rank, local_rank, devices, size // devices)
