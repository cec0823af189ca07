"""Makes a plain `python train.py` the first rank of a job, and runs the same command for the others."""

from __future__ import annotations

import atexit
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.signals import STOP_STATUSES
from reference_trainer._distributed import watch
from reference_trainer._distributed.layout import STARTED_BY_TRAINER, STARTING_FOLDER
from reference_trainer._distributed.stores import LOOPBACK, stay_on_loopback, store_on_free_port

_FIRST_RANK = "REFERENCE_TRAINER_FIRST_RANK_PID"


class Launch:
    """The other ranks, as the first one's children.

    Args:
        is_over: Tells whether this rank knows that the job is over.
        is_exiting: Tells whether this rank's latest run has failed with a `SystemExit` that has a status.
    """

    def __init__(self, size: int, is_over: Callable[[], bool], is_exiting: Callable[[], bool]) -> None:
        _check_launchable()
        self._store, port = store_on_free_port(LOOPBACK)
        describe_job(size, port)
        self._children = _start_others(size)
        self._is_over = is_over
        self._is_exiting = is_exiting
        self._pid = os.getpid()
        self._exiting = False
        self.joined = False
        """Until the ranks have met, even a child that exits cleanly would be waited for in vain."""
        threading.Thread(target=self._supervise, name="supervise ranks", daemon=True).start()
        atexit.register(self._wait_for_others)

    def _first_failure(self) -> str | None:
        """Describe how a child has failed, if one has."""
        for rank, child in self._children.items():
            status = child.poll()
            if status is not None and status < 0:
                return f"Rank {rank} was killed by signal {-status} ({signal.strsignal(-status)})."
            if status or (status == 0 and not self.joined):
                return f"Rank {rank} exited with status {status}."
        return None

    def _supervise(self) -> None:
        """End the job if a child fails and this rank does not notice in time. It runs in a thread of its own."""
        while (failure := self._first_failure()) is None:
            time.sleep(watch.INTERVAL)
        time.sleep(watch.GRACE if self.joined else 0)
        while self._is_over() or self._exiting:
            time.sleep(watch.INTERVAL)
        self._kill_others()
        watch.exit_now(failure, self._stop_status() or 1)

    def _wait_for_others(self) -> None:
        """At exit, wait for the children, and fail this process if one of them has failed."""
        if os.getpid() != self._pid:  # A fork inherits the exit handlers.
            return
        self._exiting = True
        crashed = hasattr(sys, "last_value")
        deadline = float("inf")
        while any(child.poll() is None for child in self._children.values()) and time.monotonic() < deadline:
            if crashed or self._is_over() or self._first_failure():
                deadline = min(deadline, time.monotonic() + watch.GRACE)
            time.sleep(0.02)
        self._kill_others()
        failure = self._first_failure()
        all_stopped = all(child.returncode in STOP_STATUSES for child in self._children.values())
        has_own_status = not crashed and (self._is_exiting() or (self._is_over() and all_stopped))
        if failure is None or has_own_status:
            return
        if crashed and not self._stop_status():
            print(failure, file=sys.stderr)
        else:  # Nothing else lets an exit handler change the status.
            watch.exit_now(failure, self._stop_status() or 1)

    def _stop_status(self) -> int | None:
        """Return the status of a rank that a signal has stopped, which one process alone would exit with too."""
        statuses = (child.returncode for child in self._children.values())
        return next((status for status in statuses if status in STOP_STATUSES), None)

    def _kill_others(self) -> None:
        for child in self._children.values():
            child.kill()
            child.wait()


def follow_first_rank() -> None:
    """In a rank that `Launch` started: end when the first rank is gone, since nobody else would end this one."""

    def follow(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(watch.INTERVAL)
        watch.exit_now("Rank 0 has died.")

    if parent := os.environ.pop(_FIRST_RANK, None):
        threading.Thread(target=follow, args=(int(parent),), name="follow rank 0", daemon=True).start()


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules or sys.argv[:1] in ([], [""], ["-"])


def _check_launchable() -> None:
    if is_interactive():
        problem = 'A notebook or a prompt cannot be run again for each rank. Use a script or `strategy="ddp_fork"`'
    elif os.environ.get("OMPI_COMM_WORLD_SIZE", "1") != "1":
        problem = "The tasks of `mpirun` would each start a job. Let it run one `torchrun` on each node"
    elif dist.is_initialized():
        problem = "This process has a process group, but not `torchrun`'s variables. Start the job with `torchrun`"
    else:
        return
    raise MisconfigurationException(f"{problem}, or pass `devices=1`.")


def describe_job(size: int, port: int, rank: int = 0) -> None:
    """Give this process the environment that `torchrun` would have given it."""
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({name: str(number) for name, number in numbers.items()})
    os.environ.update(MASTER_ADDR=LOOPBACK, MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    os.environ[STARTED_BY_TRAINER] = "1"
    stay_on_loopback()
    if "OMP_NUM_THREADS" not in os.environ:  # Or each rank would take every core.
        torch.set_num_threads(max(1, torch.get_num_threads() // size))
        os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())


def _start_others(size: int) -> dict[int, subprocess.Popen[bytes]]:
    """Start the other ranks, and return their processes by rank.

    In sessions of their own, so that Ctrl-C reaches only the first rank, which tells the others.
    """
    return {
        rank: subprocess.Popen(
            [sys.executable, *sys.orig_argv[1:]],
            cwd=STARTING_FOLDER,
            env={**os.environ, _FIRST_RANK: str(os.getpid()), "RANK": str(rank), "LOCAL_RANK": str(rank)},
            start_new_session=True,
        )
        for rank in range(1, size)
    }
