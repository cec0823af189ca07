"""What the strategies with one process for each device have in common: their place in the job, and its collectives."""

from __future__ import annotations

import os
from abc import abstractmethod
from datetime import timedelta
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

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
from reference_trainer._distributed.many_ranks import ManyRanks, RankParts
from reference_trainer._distributed.parallelism import Parallelism
from reference_trainer.accelerators import Accelerator
from reference_trainer.module import Module
from reference_trainer.strategies.precision import Precision
from reference_trainer.strategies.strategy import Strategy

_Value = TypeVar("_Value")
_Kind = TypeVar("_Kind", bound=Parallelism)

DEFAULT_TIMEOUT = timedelta(minutes=30)


class ParallelStrategy(Strategy, Generic[_Kind]):
    """The base of `DDPStrategy`, `FSDPStrategy` and `ModelParallelStrategy`.

    Args:
        accelerator, parallel_devices, cluster_environment, checkpoint_io, precision_plugin: They stand in for the
            trainer's arguments.
        process_group_backend: By default "nccl" on CUDA, and "gloo" on the CPU. Or one for each kind of device, as in
            "cpu:gloo,cuda:nccl".
        timeout: How long a rank waits for the others, when they meet and in each collective.
    """

    is_parallel = True
    _layout: Layout
    _group: HostGroup | None = None
    """Set once the processes have met."""
    _parallelism: _Kind | None = None
    """That of the current or latest entry point."""

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta | None = None,
    ) -> None:
        super().__init__(accelerator, checkpoint_io, precision_plugin)
        self.wanted_devices = parallel_devices and [torch.device(device) for device in parallel_devices]
        if cluster_environment is not None:
            self.cluster_environment = cluster_environment
        if timeout is None:
            timeout = DEFAULT_TIMEOUT
        if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
            name = type(self).__name__
            raise MisconfigurationException(f"`{name}(timeout={timeout!r})` is not valid. Use a `timedelta`.")
        self.process_group_backend = process_group_backend
        self.timeout = timeout

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        step = partial(super().training_step, *args, **kwargs)
        return step() if self._parallelism is None else self._parallelism.training_step(step)

    def pre_backward(self, loss: Tensor) -> None:
        if self._parallelism is not None:
            self._parallelism.pre_backward(loss)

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
        self._group = self._parallelism = None
        self._layout, self.root_device = layout, self.parallel_devices[layout.local_rank]
        self.global_rank, self.local_rank, self.node_rank = (
            layout.rank,
            layout.local_rank,
            layout.node_rank,
        )
        self.world_size, self.num_nodes, self.is_global_zero = layout.size, layout.nodes, layout.rank == 0
        if layout.size > 1 or self.is_sharded:
            set_rank(layout.rank)
            self.process_group_backend = self.process_group_backend or self._default_backend()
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

    def many_ranks(
        self, call: str, module: Module, settings: Settings, position: Position, **parts: Any
    ) -> ManyRanks | None:
        if self.world_size == 1 and not self.is_sharded:
            return None
        rank_parts = RankParts(**parts)
        self._parallelism = self._new_parallelism(module, settings, position, rank_parts)
        return ManyRanks(self._layout, partial(self._join, settings), self._parallelism, call, rank_parts)

    @abstractmethod
    def _new_parallelism(self, module: Module, settings: Settings, position: Position, parts: RankParts) -> _Kind: ...

    def _default_backend(self) -> str:
        return "nccl" if self.root_device.type == "cuda" else "gloo"

    def _join(self, settings: Settings) -> HostGroup:
        # Lightning resets the seed at this point, and workers' seeds come from the generator's state.
        if seeds_workers() or (settings.draws_as_lightning and "PL_GLOBAL_SEED" in os.environ):
            seed_everything(global_seed(), workers=seeds_workers(), verbose=False)
        self.accelerator.setup_device(self.root_device)
        self._group = job.join(self._layout, str(self.process_group_backend), self.timeout)
        return self._group

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_group", "_parallelism")}
