"""Data-parallel training: one process for each device, each with a copy of the module."""

from __future__ import annotations

import inspect
from datetime import timedelta
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.position import Position
from reference_trainer._base.settings import Settings
from reference_trainer._checkpoint_io.plugins import CheckpointIO
from reference_trainer._distributed.environments import ClusterEnvironment
from reference_trainer._distributed.many_ranks import RankParts
from reference_trainer._distributed.wrapping import Wrapping
from reference_trainer.accelerators import Accelerator
from reference_trainer.module import Module
from reference_trainer.strategies.parallel import DEFAULT_TIMEOUT, ParallelStrategy
from reference_trainer.strategies.precision import Precision

_SETTINGS = (
    *("find_unused_parameters", "static_graph", "gradient_as_bucket_view", "bucket_cap_mb"),
    *("broadcast_buffers", "forward_sync_buffers"),
)


class DDPStrategy(ParallelStrategy[Wrapping]):
    """What `strategy="ddp"` uses. On one device it makes no process group, and exchanges nothing.

    Args:
        settings: `find_unused_parameters`, `static_graph`, `gradient_as_bucket_view`, `bucket_cap_mb` and
            `broadcast_buffers` (or `forward_sync_buffers`), for torch's `DistributedDataParallel`.
    """

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        *,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta = DEFAULT_TIMEOUT,
        start_method: str = "popen",
        find_unused_parameters: bool | None = None,
        static_graph: bool | None = None,
        gradient_as_bucket_view: bool | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(
            accelerator,
            parallel_devices,
            cluster_environment,
            checkpoint_io,
            precision_plugin,
            process_group_backend,
            timeout,
        )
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
        self.settings = settings
        self.start_method = start_method

    @property
    def model(self) -> torch.nn.Module:
        replica = None if self._parallelism is None else self._parallelism.replica
        return self.lightning_module if replica is None else replica

    def setup(self, trainer: Any = None) -> None:
        super().setup()
        if self._parallelism is not None:
            self._parallelism.setup()

    def _new_parallelism(self, module: Module, settings: Settings, position: Position, parts: RankParts) -> Wrapping:
        return Wrapping(module, self.root_device, self.settings, settings, position)
