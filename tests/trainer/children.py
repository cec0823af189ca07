"""Real processes for tests that kill or limit one, or that need several.

They are forks of a server that has only imported things, which saves importing torch again. The test's own process
will not do: after one backward pass on a machine with a GPU, torch refuses autograd in its forks.
"""

import multiprocessing
import os
import signal
import sys
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection

import cloudpickle
import torch

CONTEXT = multiprocessing.get_context("forkserver")
PRELOADED = [
    *("torch._dynamo", "cloudpickle", "pytest", "pytorch_lightning", "reference_trainer"),
    *(f"reference_trainer._distributed.sharding.{name}" for name in ("loading", "policies", "sharding")),
]


def start_child(program, *arguments):
    """Run `program`, which may be a closure, with this process's folder, variables, warning filters and output.

    It does not see what this process has patched. `arguments` may be sockets and pipes.
    """
    CONTEXT.set_forkserver_preload(PRELOADED)
    with Connection(os.dup(1)) as output, Connection(os.dup(2)) as errors:
        pickled = cloudpickle.dumps((program, warnings.filters))
        child = CONTEXT.Process(target=_run, args=(pickled, dict(os.environ), output, errors, arguments))
        child.start()
    return child


def _run(pickled, environment, output, errors, arguments):
    for number, stream in ((1, output), (2, errors)):
        os.dup2(stream.fileno(), number)
        stream.close()
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # The server may have inherited an ignored one.
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else None, force=True)  # For loader workers.
    torch.set_num_threads(1)
    program, filters = cloudpickle.loads(pickled)
    warnings.resetwarnings()
    warnings.filters.extend(filters)
    program(*arguments)


def exit_status(program):
    """Run `program` in a process group of its own. The status is negative if a signal killed it."""

    def in_own_group():
        os.setsid()
        program()

    child = start_child(in_own_group)
    child.join(120)
    status = child.exitcode
    if status is None:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
    return status
