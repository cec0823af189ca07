"""What the trainer has to know of, and do to, all of a program's process groups. torch has no public names for it."""

from __future__ import annotations

from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

_ON_DEVICE = ("nccl", "xccl")
_NEVER_SENT = 2**30
"""A tag that no message has."""


class Collectives(NamedTuple):
    """How many collectives a rank has begun."""

    total: int
    on_device: int
    """Those that the host only queues. Unlike gloo's count, this one leaves out `send` and `recv`."""


def is_registered(group: Any) -> bool:
    return group in distributed_c10d._world.pg_map


def count_collectives(size: int, but_for: Any) -> Collectives:
    """Count those in the groups of `size` ranks. The back ends count on the host, so this waits for no device."""
    total = on_device = 0
    for group, members in list(distributed_c10d._world.pg_group_ranks.items()):
        if len(members) == size and group is not but_for:
            for name, backend in _backends(group).items():
                with suppress(RuntimeError):  # MPI and most plug-ins do not count.
                    count = backend._get_sequence_number_for_group()
                    total += count
                    on_device += count if name in _ON_DEVICE else 0
    return Collectives(total, on_device)


def abort_collectives() -> None:
    """End those that wait on a device for another rank. The groups stay registered, and gloo's stay usable."""
    for group in list(distributed_c10d._world.pg_map):
        for name, backend in _backends(group).items():
            if name in _ON_DEVICE:
                with suppress(Exception):  # It must not replace the error that it follows.
                    backend.abort()


def close_sockets() -> None:
    """Free the ranks that wait for this one in gloo, which closes all of a group's connections after a time-out."""
    for group in list(distributed_c10d._world.pg_map):
        if (backend := _backends(group).get("gloo")) is not None and group.size() > 1:
            # Unlike `recv`, this writes to no socket, which a rank that fails at the same moment may be closing.
            with suppress(RuntimeError):
                backend.recv_anysource([torch.zeros(1, device="cpu")], _NEVER_SENT).wait(timedelta(milliseconds=1))


def abort_groups() -> None:
    """`destroy_process_group`, without its wait for pending collectives. torch 2.6 can do that only for NCCL."""
    with suppress(Exception):
        distributed_c10d._abort_process_group()


def default_store() -> dist.Store:
    return distributed_c10d._get_default_store()


def _backends(group: Any) -> dict[str, Any]:
    """Return the group's back ends by name.

    A group may have one for each kind of device, as with "cpu:gloo,cuda:nccl", and then no default one.
    """
    return {backend.name(): backend for backend in map(group._get_backend, group._device_types)}
