"""Makes this process's default gloo group behave as NCCL does, where that differs."""

import threading

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ProcessGroupGloo

from reference_trainer import Callback


class SimulatedNccl(Callback):
    """The host only queues an exchange of gradients. Reading from the device, or destroying the group, waits for it."""

    def __init__(self):
        self.queued, self.aborted = [], threading.Event()

    def setup(self, trainer, module, stage):
        ProcessGroupGloo.name = lambda backend: "nccl" if backend.options.group_name == "0" else "gloo"
        ProcessGroupGloo.abort = dist.ProcessGroup.abort = lambda _: self.aborted.set()
        dist.ProcessGroup.shutdown = lambda _: self.synchronize()

    def on_train_start(self, trainer, module):
        trainer.model.register_comm_hook(None, self._exchange)

    def all_reduce(self, tensor):
        self.queued.append(dist.all_reduce(tensor, async_op=True).get_future())

    def synchronize(self):
        """A peer that is gone does not end the wait."""
        while not (all(map(_has_succeeded, self.queued)) or self.aborted.wait(0.01)):
            pass

    def _exchange(self, state, bucket):
        self.all_reduce(bucket.buffer().clone())
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future


def _has_succeeded(future):
    try:
        return future.done() and bool(future.value())
    except RuntimeError:
        return False
