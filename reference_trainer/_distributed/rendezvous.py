"""The store through which ranks find each other, and a fresh part of it for each time that they do."""

from __future__ import annotations

import os
import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._distributed import process_groups
from reference_trainer._distributed.environments import is_built_in, is_slurm
from reference_trainer._distributed.layout import Layout
from reference_trainer._distributed.step_store import store_of_step
from reference_trainer._distributed.stores import tcp_store


def connect(layout: Layout, timeout: timedelta) -> dist.Store:
    """Return the job's store, as torch's "env://" would, which however insists on libuv for a launcher's store."""
    if dist.is_initialized():
        return process_groups.default_store()
    if layout.cluster is not None and is_slurm(layout.cluster):
        return store_of_step(layout.cluster, layout, timeout)
    host, port = _address(layout)
    is_host = layout.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    return tcp_store(host, port, world_size=layout.size, is_master=is_host, multi_tenant=is_host, timeout=timeout)


def _address(layout: Layout) -> tuple[str, int]:
    if layout.cluster is not None and not is_built_in(layout.cluster):  # Its defaults would not bring ranks together.
        return layout.cluster.main_address, int(layout.cluster.main_port)
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise MisconfigurationException(f"The ranks cannot find each other without {missing[0]}. Use `torchrun`.")
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


def new_attempt(store: dist.Store, layout: Layout, timeout: timedelta) -> dist.Store:
    """A part of `store` that all ranks share, and that nothing has used.

    The store outlives failures and `torchrun`'s restarts, and each node counts those for itself. So rank 0 makes up a
    name, and each other rank asks for it under a new token, to which no earlier attempt can have left an answer.
    """
    store = dist.PrefixStore("trainer", store)
    name = uuid.uuid4().hex
    if layout.rank == 0:
        _announce(store, name, layout.size, timeout)
    else:
        token = name
        store.set(f"token/{layout.rank}", token)
        store.wait([f"answer/{token}"], timeout)
        name = store.get(f"answer/{token}").decode()
        store.set(f"{name}/joined/{layout.rank}", "1")
    return dist.PrefixStore(name, store)


def _announce(store: dist.Store, name: str, size: int, timeout: timedelta) -> None:
    """Tell every other rank the name of this attempt.

    A token may be a dead process's, so answer each rank's latest until that rank confirms.
    """
    absent = list(range(1, size))
    deadline = time.monotonic() + timeout.total_seconds()
    while absent := [rank for rank in absent if not store.check([f"{name}/joined/{rank}"])]:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"The ranks {absent} have not joined the job within {timeout}.")
        for rank in absent:
            if store.check([f"token/{rank}"]):
                store.set(f"answer/{store.get(f'token/{rank}').decode()}", name)
        time.sleep(0.01)
