"""Real processes for tests that kill or limit one. They are forked, which saves importing torch again."""

import multiprocessing
import os
import signal
from contextlib import suppress

import torch


def exit_status(program):
    """Run `program` in a process group of its own. The status is negative if a signal killed it."""

    def in_own_group():
        os.setsid()
        program()

    torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports much, and each child would do it again.
    child = multiprocessing.get_context("fork").Process(target=in_own_group)
    child.start()
    child.join(120)
    status = child.exitcode
    if status is None:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
    return status
