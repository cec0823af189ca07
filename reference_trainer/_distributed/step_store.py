"""How the tasks of `srun` find their store, although SLURM gives them no port.

A port that is worked out from the job's id may be another job's. So rank 0 puts the store on any free port, and says
which at the first free one of a few ports that all ranks work out alike. The others try each of those, send nothing,
and believe only a greeting that names their own step.
"""

from __future__ import annotations

import ipaddress
import os
import socket
import time
import zlib
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from reference_trainer._distributed.environments import ClusterEnvironment
from reference_trainer._distributed.layout import Layout
from reference_trainer._distributed.stores import LOOPBACK, listen, stay_on_loopback, store_on_free_port, tcp_store

_SPARE_PORTS = range(15000, 25000)
"""Below those that Linux hands out itself."""
_SPARES = 7
_ANSWER_SECONDS = 2.0
_POLL_SECONDS = 0.1


def store_of_step(cluster: ClusterEnvironment, layout: Layout, timeout: timedelta) -> dist.Store:
    """Host the step's store on rank 0, or find it from another rank."""
    names = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
    step = "step " + ".".join(os.environ.get(name, "0") for name in names)
    spares = [zlib.crc32(f"{step} {number}".encode()) % len(_SPARE_PORTS) for number in range(_SPARES)]
    ports = [int(cluster.main_port), *(_SPARE_PORTS[index] for index in spares)]
    host = cluster.main_address
    if layout.nodes == 1:
        host = LOOPBACK
        stay_on_loopback()
    if layout.rank == 0:
        return _host(_interface_for(host), ports, step, layout.size, timeout)
    store = tcp_store(host, _ask_for_port(host, ports, step, timeout), timeout=timeout)
    store.add("arrived", 1)
    return store


def _interface_for(host: str) -> str:
    """Return the address for rank 0 to listen on, which is empty for all.

    A name may lead to loopback on its own node and to the network elsewhere, so only an address narrows it.
    """
    try:
        return host if ipaddress.IPv4Address(host).is_loopback else ""
    except ValueError:
        return LOOPBACK if host == "localhost" else ""


def _host(address: str, ports: list[int], step: str, size: int, timeout: timedelta) -> dist.Store:
    """Open the store, and greet each visitor with its port until all ranks have arrived."""
    store, port = store_on_free_port(address, timeout=timeout)
    deadline = time.monotonic() + timeout.total_seconds()
    with _listen_on_one_of(address, ports) as listener:
        listener.settimeout(_POLL_SECONDS)
        while (arrived := store.add("arrived", 0) + 1) < size:
            if time.monotonic() > deadline:
                raise dist.DistStoreError(f"Only {arrived} of the {size} tasks of `srun` have come within {timeout}.")
            with suppress(OSError), listener.accept()[0] as visitor:
                visitor.sendall(f"{step} {port}\n".encode())
    return store


def _listen_on_one_of(address: str, ports: list[int]) -> socket.socket:
    for port in ports:
        with suppress(OSError):
            return listen(address, port)
    raise dist.DistNetworkError(f"Rank 0 cannot listen on any of the ports {ports}. Set MASTER_PORT to a free one.")


def _ask_for_port(host: str, ports: list[int], step: str, timeout: timedelta) -> int:
    """Return the store's port, from the first greeting that names this step."""
    deadline = time.monotonic() + timeout.total_seconds()
    while time.monotonic() < deadline:
        for port in ports:
            greeter, _, answer = _greeting(host, port).rpartition(" ")
            if greeter == step and answer.endswith("\n"):
                return int(answer)
        time.sleep(_POLL_SECONDS)
    raise dist.DistNetworkError(f"Rank 0 has not answered at {host}, on any of the ports {ports}, within {timeout}.")


def _greeting(host: str, port: int) -> str:
    """Return the line that whoever listens there sends, or nothing."""
    try:
        with socket.create_connection((host, port), _ANSWER_SECONDS) as connection, connection.makefile("rb") as stream:
            return stream.readline(200).decode(errors="replace")
    except socket.gaierror as error:
        if error.errno == socket.EAI_AGAIN:
            return ""
        raise dist.DistNetworkError(f"The first node, {host}, has no address: {error}. Set MASTER_ADDR.") from error
    except OSError:
        return ""
