"""Opens torch's stores, on no more interfaces than a job needs."""

from __future__ import annotations

import os
import socket
import sys
from typing import Any

import torch.distributed as dist

LOOPBACK = "127.0.0.1"


def tcp_store(host: str, port: int, **options: Any) -> dist.Store:
    """Return torch's `TCPStore`, with libuv where the build has it."""
    try:
        return dist.TCPStore(host, port, use_libuv=os.environ.get("USE_LIBUV", "1") == "1", **options)
    except RuntimeError as error:
        if "libuv" not in str(error):
            raise
    return dist.TCPStore(host, port, use_libuv=False, **options)  # Builds for Windows lack it, and tell no other way.


def listen(address: str, port: int) -> socket.socket:
    """Listen on one address or, if that is empty, on all."""
    if not address and socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=socket.SOMAXCONN)
    return socket.create_server((address, port), backlog=socket.SOMAXCONN)


def store_on_free_port(address: str, **options: Any) -> tuple[dist.Store, int]:
    """Host a store, and return it with its port. Given only an address, torch would listen on every interface."""
    listener = listen(address, 0)
    port = listener.getsockname()[1]
    options |= {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener.detach()}
    return tcp_store(address or LOOPBACK, port, **options), port


def stay_on_loopback() -> None:
    """Keep the collectives of a job on one machine off the network, unless the user has named an interface."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        if sys.platform != "win32":
            os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
