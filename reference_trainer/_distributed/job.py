"""This process's membership of its job. It outlives trainers, and ends at exit."""

from __future__ import annotations

import atexit
import os
from datetime import timedelta

import torch.distributed as dist

from reference_trainer._distributed.host_group import HostGroup
from reference_trainer._distributed.launch import Launch, follow_first_rank
from reference_trainer._distributed.layout import Layout, torchrun_layout
from reference_trainer._distributed.rendezvous import connect, new_attempt


class _Job:
    def __init__(self) -> None:
        self._launch: Launch | None = None
        self._store: dist.Store | None = None
        self._ranks: HostGroup | None = None
        self._pid = 0

    def join(self, layout: Layout, backend: str, timeout: timedelta) -> HostGroup:
        """The job's ranks. They meet anew after a failure, or if the program has destroyed the process group."""
        if self._ranks is not None and self.is_open() and self._ranks.size == layout.size:
            self._ranks.expect_exit(None)
            return self._ranks
        if self._ranks is not None:
            self._ranks.close()
        self._ranks = None
        store = dist.HashStore() if layout.size == 1 else self._meet(layout, timeout)
        self._pid = os.getpid()
        atexit.unregister(self.leave)
        atexit.register(self.leave)  # Runs before `Launch` waits for the others, who may be waiting for this.
        owned = not dist.is_initialized()
        if owned:
            dist.init_process_group(backend, store=store, rank=layout.rank, world_size=layout.size, timeout=timeout)
        self._ranks = HostGroup(store, timeout, owns_default_group=owned)
        if self._launch is not None:
            self._launch.joined = True
        return self._ranks

    def _meet(self, layout: Layout, timeout: timedelta) -> dist.Store:
        """Start the other ranks if no launcher has, and return a fresh part of the store that all have found."""
        if layout.cluster is None and torchrun_layout() is None:
            self._launch = Launch(layout.size, self._is_over, self._is_exiting)
        if self._store is None:
            follow_first_rank()
            self._store = connect(layout, timeout)
        return new_attempt(self._store, layout, timeout)

    def is_open(self) -> bool:
        return self._ranks is not None and self._ranks.is_open()

    def has_met(self) -> bool:
        return self._store is not None

    def _is_over(self) -> bool:
        return self._ranks is not None and (self._ranks.failed or self._ranks.agreed_exit is not None)

    def _is_exiting(self) -> bool:
        return self._ranks is not None and self._ranks.has_exited

    def leave(self) -> None:
        if self._ranks is not None and os.getpid() == self._pid:
            self._ranks.close()


_JOB = _Job()
join = _JOB.join
is_open = _JOB.is_open
has_met = _JOB.has_met
leave = _JOB.leave
