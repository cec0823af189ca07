"""Data-parallel training: one process for each device, each with a copy of the module."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from reference_trainer._base.errors import MisconfigurationException, warn_inexact
from reference_trainer._base.position import Position
from reference_trainer._base.settings import Settings
from reference_trainer._base.states import TrainerFn
from reference_trainer._checkpoint_io.plugins import CheckpointIO
from reference_trainer._distributed.environments import ClusterEnvironment
from reference_trainer._distributed.many_ranks import RankParts
from reference_trainer._distributed.replica import Replica
from reference_trainer._distributed.wrapping import Wrapping
from reference_trainer.accelerators import Accelerator
from reference_trainer.module import Module
from reference_trainer.strategies.layer_sync import LayerSync
from reference_trainer.strategies.parallel import DEFAULT_TIMEOUT, ParallelStrategy
from reference_trainer.strategies.precision import Precision

_SETTINGS = (
    *("find_unused_parameters", "static_graph", "gradient_as_bucket_view", "bucket_cap_mb"),
    *("broadcast_buffers", "forward_sync_buffers"),
)


class DDPStrategy(ParallelStrategy[Wrapping]):
    """What `strategy="ddp"` uses. On one device it makes no process group, and exchanges nothing.

    Args:
        ddp_comm_state, ddp_comm_hook: For torch's `register_comm_hook`. `ddp_comm_wrapper` wraps the hook first.
        settings: `find_unused_parameters`, `static_graph`, `gradient_as_bucket_view`, `bucket_cap_mb` and
            `broadcast_buffers` (or `forward_sync_buffers`), for torch's `DistributedDataParallel`.
    """

    _synced_by: LayerSync | None = None
    """The plugin that has changed the module's layers, until it changes them back."""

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
        ddp_comm_state: object = None,
        ddp_comm_hook: Callable[..., Any] | None = None,
        ddp_comm_wrapper: Callable[..., Any] | None = None,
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
        if ddp_comm_hook is None and (ddp_comm_state is not None or ddp_comm_wrapper is not None):
            raise MisconfigurationException("`ddp_comm_state` and `ddp_comm_wrapper` need a `ddp_comm_hook`. Pass one.")
        self.settings = settings
        self._comm_state = ddp_comm_state
        self._comm_hook = ddp_comm_hook
        self._comm_wrapper = ddp_comm_wrapper
        self.start_method = start_method

    @property
    def model(self) -> torch.nn.Module:
        replica = None if self._parallelism is None else self._parallelism.replica
        return self.lightning_module if replica is None else replica

    def setup(self, trainer: Any = None) -> None:
        super().setup()
        if self._parallelism is None:
            return
        is_fitting = self.lightning_module.trainer.state.fn is TrainerFn.FITTING
        if is_fitting and self.layer_sync is not None and self._synced_by is None:
            self.layer_sync.apply(self.lightning_module)
            self._synced_by = self.layer_sync
        self._parallelism.setup()

    def teardown(self) -> None:
        if (layer_sync := self._synced_by) is not None:
            self._synced_by = None
            layer_sync.revert(self.lightning_module)
        super().teardown()

    def pre_backward(self, loss: torch.Tensor) -> None:
        replica = self.model
        # A thawed parameter brings a new wrapper, which needs the hook again.
        if self._comm_hook is not None and isinstance(replica, Replica) and not replica.has_strategys_hook:
            hook = self._comm_hook if self._comm_wrapper is None else self._comm_wrapper(self._comm_hook)
            replica.register_comm_hook(self._comm_state, hook)
            replica.has_strategys_hook = True
        super().pre_backward(loss)

    def load_optimizer_state_dict(self, checkpoint: dict[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        if not isinstance(self._comm_state, torch.distributed.ProcessGroup | None):
            warn_inexact("no checkpoint holds the `ddp_comm_state`")

    def _new_parallelism(self, module: Module, settings: Settings, position: Position, parts: RankParts) -> Wrapping:
        return Wrapping(module, self.root_device, self.settings, settings, position)
