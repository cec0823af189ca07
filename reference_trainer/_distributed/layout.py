"""How many processes a job has, and which of them this one is."""

from __future__ import annotations

import os
from typing import NamedTuple

from reference_trainer._base.errors import MisconfigurationException

try:
    STARTING_FOLDER = os.getcwd()
    """The command line's paths are relative to this, wherever the script goes before `fit`."""
except FileNotFoundError:
    STARTING_FOLDER = "."


class Layout(NamedTuple):
    rank: int
    local_rank: int
    devices: int
    """On each node."""
    nodes: int

    @property
    def size(self) -> int:
        return self.devices * self.nodes


def launched_as() -> Layout | None:
    """What `torchrun`'s variables say, or `None` if no launcher started this process."""
    if os.environ.get("WORLD_SIZE", "1") == "1" and "LOCAL_RANK" not in os.environ:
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


def find_layout(devices: int, nodes: int) -> Layout:
    """This process's place in a job of that shape. Without a launcher, it is the first, and will start the others."""
    asked, launched = f"`Trainer(num_nodes={nodes}, devices={devices})`", launched_as()
    if launched is not None and (launched.devices, launched.nodes) != (devices, nodes):
        raise MisconfigurationException(
            f"{asked} does not match this job. Pass `devices={launched.devices}, num_nodes={launched.nodes}`, "
            "or change `--nproc-per-node` and `--nnodes` of `torchrun`."
        )
    if launched is None and nodes > 1:
        raise MisconfigurationException(f"{asked} needs a launcher. Use `torchrun --nnodes={nodes}` on each node.")
    return launched or Layout(0, 0, devices, 1)
