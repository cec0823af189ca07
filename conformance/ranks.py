"""Runs one scenario on several ranks, each in a fork with the environment that `torchrun` would give it."""

from __future__ import annotations

import multiprocessing
import os
import socket
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

from conformance.adapter import AdapterError, Unsupported
from conformance.ledger import Ledger

_LOOPBACK = "127.0.0.1"
_GRACE = 20.0
"""Seconds that the other ranks get once one has finished."""


class TrainerDied(Exception):
    """A process of the trainer's hung or ended. The message says which."""


def run_on_ranks(count: int, run: Callable[[], Ledger]) -> Ledger:
    """The first rank's ledger, with the others' as its `peers`."""
    if "fork" not in multiprocessing.get_all_start_methods():
        raise Unsupported("This system cannot fork the ranks.")
    context = multiprocessing.get_context("fork")
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        port = probe.getsockname()[1]
    pending: dict[Any, int] = {}
    ledgers: dict[int, Ledger] = {}
    children = []
    try:
        for rank in range(count):
            connection, far_end = context.Pipe(duplex=False)
            children.append(context.Process(target=_serve, args=(_environment(rank, count, port), run, far_end)))
            children[-1].start()
            far_end.close()
            pending[connection] = rank
        while pending:
            ready = wait(list(pending), _GRACE if ledgers else None)
            if not ready:
                raise TrainerDied(f"rank {min(pending.values())} was still running when the others had finished")
            rank = pending.pop(ready[0])
            ledgers[rank] = _receive(ready[0], rank)
    finally:
        for child in children:
            child.kill()
            child.join()
    ledgers[0].peers = [ledgers[rank] for rank in range(1, count)]
    return ledgers[0]


def _environment(rank: int, count: int, port: int) -> dict[str, str]:
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    return {
        **{name: str(number) for name, number in numbers.items()},
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": "conformance",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }


def _receive(connection: Any, rank: int) -> Ledger:
    try:
        reply: Ledger | Exception = connection.recv()
    except EOFError:
        raise TrainerDied(f"the process of rank {rank} ended") from None
    if isinstance(reply, Exception):
        raise reply
    return reply


def _serve(environment: dict[str, str], run: Callable[[], Ledger], connection: Connection) -> None:
    os.environ.update(environment)
    try:
        connection.send(run())
    except (AdapterError, Unsupported) as problem:
        connection.send(problem)
    # Leaving now would close sockets that a slower rank is still reading. The parent ends this process.
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join(2 * _GRACE)
