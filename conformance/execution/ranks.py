"""Runs one scenario on several ranks, each in a process with the environment that `torchrun` would give it."""

import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from conformance.contract import AdapterError, TrainerDied, Unsupported
from conformance.ledger import Ledger

_LOOPBACK = "127.0.0.1"
_GRACE = 20.0
"""Seconds that the other ranks get once one has finished."""


def run_on_ranks(count: int, run: Callable[[], Ledger], pickle_run: Callable[[], bytes]) -> Ledger:
    """Run the ranks, and return the first one's ledger, with the others' as its `peers`.

    Each rank is a fork that calls `run`. Where a fork could not train, it is a new interpreter instead, which calls
    the function that `pickle_run` gives.
    """
    if "fork" not in multiprocessing.get_all_start_methods():
        raise Unsupported("This system cannot fork the ranks.")
    pickled = None if forks_can_train() else pickle_run()
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        port = probe.getsockname()[1]
    pending: dict[Any, int] = {}
    ledgers: dict[int, Ledger] = {}
    with ExitStack() as cleanup:
        for rank in range(count):
            connection, far_end = Pipe()
            cleanup.enter_context(connection)
            pending[connection] = rank
            environment = _environment(rank, count, port)
            with far_end:
                child = _start_anew(environment, pickled, far_end) if pickled else _fork(environment, run, far_end)
            cleanup.callback(child.wait if isinstance(child, subprocess.Popen) else child.join)
            cleanup.callback(child.kill)
        while pending:
            ready = wait(list(pending), _GRACE if ledgers else None)
            if not ready:
                raise TrainerDied(f"rank {min(pending.values())} was still running when the others had finished")
            rank = pending.pop(ready[0])
            ledgers[rank] = _receive(ready[0], rank)
    ledgers[0].peers = [ledgers[rank] for rank in range(1, count)]
    return ledgers[0]


def forks_can_train() -> bool:
    """Return whether a fork of this process can run a backward pass.

    Where any device exists, a process's first backward pass starts threads, and torch refuses autograd in its forks.

    torch has no way to ask whether that has happened, so a fork tries.
    """
    import torch

    if not (child := os.fork()):
        try:
            with torch.inference_mode(False), torch.enable_grad():
                torch.ones((), requires_grad=True, device="cpu").backward()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def _fork(environment: dict[str, str], run: Callable[[], Ledger], connection: Connection) -> Any:
    """Start a rank as a fork of this process."""

    def serve() -> None:
        os.environ.update(environment)
        _serve(run, connection)

    child = multiprocessing.get_context("fork").Process(target=serve)
    child.start()
    return child


def _start_anew(environment: dict[str, str], pickled: bytes, connection: Connection) -> subprocess.Popen[bytes]:
    """Start a rank as a new interpreter. That is not left to multiprocessing, which would run the user's script."""
    variables = {**os.environ, **environment, "PYTHONPATH": os.pathsep.join(entry or "." for entry in sys.path)}
    code = f"from {__name__} import _serve_standard_input as serve; serve({connection.fileno()})"
    with tempfile.TemporaryFile() as job:
        job.write(pickled)
        job.seek(0)
        return subprocess.Popen(
            [sys.executable, "-P", "-c", code], stdin=job, env=variables, pass_fds=[connection.fileno()]
        )


def _serve_standard_input(descriptor: int) -> None:
    """In a new interpreter, run the job that was pickled into its standard input."""

    def run() -> Ledger:
        try:
            job: Callable[[], Ledger] = pickle.load(sys.stdin.buffer)
        except Exception as error:
            raise AdapterError(f"A rank's new process could not import the adapter: {error!r}.") from None
        return job()

    _serve(run, Connection(descriptor))


def _environment(rank: int, count: int, port: int) -> dict[str, str]:
    """Return the variables that `torchrun` sets for a rank."""
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    return {
        **{name: str(number) for name, number in numbers.items()},
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": "conformance",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }


def _receive(connection: Any, rank: int) -> Ledger:
    """Return a rank's ledger, or raise what it sent instead."""
    try:
        reply: Ledger | Exception = connection.recv()
    except EOFError:
        raise TrainerDied(f"the process of rank {rank} ended") from None
    if isinstance(reply, Exception):
        raise reply
    return reply


def _serve(run: Callable[[], Ledger], connection: Connection) -> None:
    """In a rank's process, run the job and send back its ledger or its refusal."""
    try:
        connection.send(run())
    except (AdapterError, Unsupported) as problem:
        connection.send(problem)
    # Leaving now would close sockets that a slower rank is still reading. The parent ends this process.
    connection.poll(2 * _GRACE)
