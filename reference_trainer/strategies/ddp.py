"""Data-parallel training: one process for each device, each with a copy of the module."""

from __future__ import annotations

import inspect
import os
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.position import Position
from reference_trainer._base.randomness import global_seed, seed_everything, seeds_workers
from reference_trainer._base.rank_zero import set_rank
from reference_trainer._base.settings import Settings
from reference_trainer._checkpoint_io.plugins import CheckpointIO
from reference_trainer._distributed import job, tensors
from reference_trainer._distributed.environments import ClusterEnvironment
from reference_trainer._distributed.host_group import HostGroup
from reference_trainer._distributed.layout import Layout
from reference_trainer._distributed.many_ranks import ManyRanks
from reference_trainer._distributed.wrapping import Wrapping
from reference_trainer.accelerators import Accelerator
from reference_trainer.module import Module
from reference_trainer.strategies.precision import Precision
from reference_trainer.strategies.strategy import Strategy

_Value = TypeVar("_Value")

_SETTINGS = (
    *("find_unused_parameters", "static_graph", "gradient_as_bucket_view", "bucket_cap_mb"),
    *("broadcast_buffers", "forward_sync_buffers"),
)


class DDPStrategy(Strategy):
    """What `strategy="ddp"` uses. On one device it makes no process group, and exchanges nothing.

    Args:
        accelerator, parallel_devices, checkpoint_io, precision_plugin: They stand in for the trainer's arguments.
        process_group_backend: By default "nccl" on CUDA, and "gloo" on the CPU. Or one for each kind of device, as in
            "cpu:gloo,cuda:nccl".
        timeout: How long a rank waits for the others, when they meet and in each collective.
        settings: `find_unused_parameters`, `static_graph`, `gradient_as_bucket_view`, `bucket_cap_mb` and
            `broadcast_buffers` (or `forward_sync_buffers`), for torch's `DistributedDataParallel`.
    """

    _layout: Layout
    _group: HostGroup | None = None
    """Set once several processes have met."""
    _wrapping: Wrapping | None = None

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        *,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta = timedelta(minutes=30),
        find_unused_parameters: bool | None = None,
        static_graph: bool | None = None,
        gradient_as_bucket_view: bool | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(accelerator, checkpoint_io, precision_plugin)
        self.wanted_devices = parallel_devices and [torch.device(device) for device in parallel_devices]
        # `LightningCLI` takes only the arguments that it finds in the signature.
        named = {
            "find_unused_parameters": find_unused_parameters,
            "static_graph": static_graph,
            "gradient_as_bucket_view": gradient_as_bucket_view,
        }
        settings |= {name: value for name, value in named.items() if value is not None}
        known = inspect.signature(DistributedDataParallel).parameters.keys() & _SETTINGS
        if unknown := sorted(settings.keys() - known):
            raise MisconfigurationException(f"`DDPStrategy` does not support {unknown}. Leave them out.")
        if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
            raise MisconfigurationException(f"`DDPStrategy(timeout={timeout!r})` is not valid. Use a `timedelta`.")
        self.process_group_backend = process_group_backend
        self.timeout = timeout
        if cluster_environment is not None:
            self.cluster_environment = cluster_environment
        self.settings = settings

    @property
    def model(self) -> torch.nn.Module:
        replica = None if self._wrapping is None else self._wrapping.replica
        return self.lightning_module if replica is None else replica

    def setup(self, trainer: Any = None) -> None:
        super().setup()
        if self._wrapping is not None:
            self._wrapping.setup()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        step = partial(super().training_step, *args, **kwargs)
        return step() if self._wrapping is None else self._wrapping.training_step(step)

    def pre_backward(self, loss: Tensor) -> None:
        if self._wrapping is not None:
            self._wrapping.pre_backward(loss)

    def barrier(self, name: str | None = None) -> None:
        if self._group is not None and not self._group.failed:
            self._group.meet(f"a barrier ({name})" if name else "a barrier")

    def broadcast(self, obj: _Value, src: int = 0) -> _Value:
        return obj if self._group is None else self._group.broadcast("`broadcast`", obj, src)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self._group is None:
            return tensor
        return tensors.reduce(self._group, torch.as_tensor(tensor, device=self.root_device), group, reduce_op)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """The result has a leading dimension with one entry for each process."""
        if self._group is None:
            return (tensor if sync_grads else tensor.detach()).unsqueeze(0)
        return tensors.all_gather(self._group, tensor, group, sync_grads)

    def place(self, layout: Layout) -> None:
        """The trainer calls this to say which of the job's processes this is."""
        self._group = self._wrapping = None
        self._layout, self.root_device = layout, self.parallel_devices[layout.local_rank]
        self.global_rank, self.local_rank, self.node_rank = (
            layout.rank,
            layout.local_rank,
            layout.node_rank,
        )
        self.world_size, self.num_nodes, self.is_global_zero = layout.size, layout.nodes, layout.rank == 0
        if layout.size > 1:
            set_rank(layout.rank)
            self.process_group_backend = self.process_group_backend or (
                "nccl" if self.root_device.type == "cuda" else "gloo"
            )
            if not (torch.distributed.is_available() and self._backend_fits()):
                raise MisconfigurationException(
                    f"This torch has no {self.process_group_backend!r} backend for {self.root_device.type}. "
                    "Choose another `process_group_backend` or `accelerator`, or pass `devices=1`."
                )

    def _backend_fits(self) -> bool:
        dist, device = torch.distributed, self.root_device.type
        entries = str(self.process_group_backend).lower().split(",")
        backends = {kind or device: name for kind, _, name in (entry.rpartition(":") for entry in entries)}
        return device in backends and all(
            kind in dist.Backend.backend_capability.get(name, ()) and dist.is_backend_available(name)
            for kind, name in backends.items()
        )

    def many_ranks(self, call: str, module: Module, settings: Settings, position: Position, **parts: Any) -> ManyRanks:
        """The trainer calls this for each entry point of a job with several ranks. `parts` are for `ManyRanks`."""
        self._wrapping = Wrapping(module, self.root_device, self.settings, settings, position)
        return ManyRanks(self._layout, partial(self._join, settings), self._wrapping, call, **parts)

    def _join(self, settings: Settings) -> HostGroup:
        # Lightning resets the seed at this point, and workers' seeds come from the generator's state.
        if seeds_workers() or (settings.draws_as_lightning and "PL_GLOBAL_SEED" in os.environ):
            seed_everything(global_seed(), workers=seeds_workers(), verbose=False)
        self.accelerator.setup_device(self.root_device)
        self._group = job.join(self._layout, str(self.process_group_backend), self.timeout)
        return self._group

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_group", "_wrapping")}
