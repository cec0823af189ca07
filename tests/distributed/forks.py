"""Runs a function on several ranks, each in a process with `torchrun`'s variables."""

import os
import pickle
import socket
import sys
import traceback
import warnings
from functools import partial
from multiprocessing.connection import wait

import cloudpickle
import torch.distributed as dist

from tests.programs import trainer
from tests.trainer.children import CONTEXT, start_child

LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
HANG = 120
"""Seconds after which a job counts as hung."""


def ddp(library=None, **flags):
    flags = {"strategy": "ddp", "devices": int(os.environ["WORLD_SIZE"]), "num_sanity_val_steps": 0, **flags}
    return trainer(library, **flags) if library else trainer(**flags)


def rank():
    return int(os.environ["RANK"])


def caught(call, *args, **kwargs):
    """What `call` raises, as Python would print it."""
    try:
        call(*args, **kwargs)
    except BaseException as error:
        return "".join(traceback.format_exception_only(error))
    return "Nothing was raised."


def on_ranks(work, size=2, dying=(), patience=HANG):
    """Each rank's result. That of a rank in `dying` is its exit status."""
    children, connections, results = [], {}, {}
    try:
        with socket.create_server((LOOPBACK, 0)) as listener:
            for number in range(size):
                connection, far_end = CONTEXT.Pipe()
                children.append(start_child(partial(_serve, work, number, size), listener, far_end))
                far_end.close()
                connections[connection] = number
        while waiting := [each for each, number in connections.items() if number not in results]:
            ready = wait(waiting, patience)
            assert ready, f"The ranks {[connections[each] for each in waiting]} hang."
            number = connections[ready[0]]
            try:
                problem, results[number] = pickle.loads(ready[0].recv_bytes())
            except EOFError:
                children[number].join()
                results[number] = children[number].exitcode
                problem = None if number in dying else f"It died, with status {results[number]}."
            assert problem is None, f"Rank {number}: {problem}"
    finally:
        for child in children:
            child.kill()
            child.join()
    return [results[number] for number in range(size)]


def _serve(work, number, size, listener, connection):
    port = listener.getsockname()[1]
    numbers = {"RANK": number, "LOCAL_RANK": number, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in numbers.items()})
    os.environ.update(MASTER_ADDR=LOOPBACK, GLOO_SOCKET_IFNAME=LOOPBACK_INTERFACE, TORCHELASTIC_RUN_ID="test")
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", PL_GLOBAL_SEED="0")
    warnings.simplefilter("ignore")
    if number == 0:  # Left to itself, torch would listen on every interface.
        _store = dist.TCPStore(LOOPBACK, port, None, True, wait_for_workers=False, master_listen_fd=listener.detach())
    listener.close()
    try:
        reply = (None, work())
    except BaseException:
        reply = (traceback.format_exc(), None)
    connection.send_bytes(cloudpickle.dumps(reply))
    connection.poll(HANG)  # Stays alive, as a program that goes on after the trainer would.
