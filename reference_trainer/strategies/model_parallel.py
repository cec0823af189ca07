"""Sharding that the module chooses itself, in `configure_model`: by data, by tensor, or both."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._distributed.host_group import HostGroup
from reference_trainer._distributed.layout import Layout
from reference_trainer.module import Module
from reference_trainer.strategies.parallel import DEFAULT_TIMEOUT
from reference_trainer.strategies.sharded import ShardedStrategy

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Size = int | Literal["auto"]


class ModelParallelStrategy(ShardedStrategy):
    """Gives the module a `device_mesh`, with which its `configure_model` calls `fully_shard` or `parallelize_module`.

    Args:
        data_parallel_size: Into how many shares the data is split.
        tensor_parallel_size: How many ranks work on each share. The two multiply to the number of ranks. One that is
            "auto" follows from the other. If both are, they are the numbers of nodes and of devices on each.
        save_distributed_checkpoint: Have each rank write its own part, and not the first rank a single file.
    """

    _device_mesh: DeviceMesh | None = None

    def __init__(
        self,
        data_parallel_size: Size = "auto",
        tensor_parallel_size: Size = "auto",
        save_distributed_checkpoint: bool = True,
        process_group_backend: str | None = None,
        timeout: timedelta | None = DEFAULT_TIMEOUT,
    ) -> None:
        super().__init__(process_group_backend=process_group_backend, timeout=timeout)
        self._data_parallel_size = _size("data_parallel_size", data_parallel_size)
        self._tensor_parallel_size = _size("tensor_parallel_size", tensor_parallel_size)
        self.saves_shards = save_distributed_checkpoint

    @property
    def device_mesh(self) -> DeviceMesh:
        """All ranks, in the dimensions "data_parallel" and "tensor_parallel"."""
        if self._device_mesh is None:
            raise RuntimeError("There is no `device_mesh` before the ranks have met, in `fit` or another entry point.")
        return self._device_mesh

    def place(self, layout: Layout) -> None:
        data, tensor = self._data_parallel_size, self._tensor_parallel_size
        if tensor == "auto":
            tensor = layout.devices if data == "auto" else max(layout.size // data, 1)
        if data == "auto":
            data = max(layout.size // tensor, 1)
        if data * tensor != layout.size:
            raise MisconfigurationException(
                f"`data_parallel_size={data}` times `tensor_parallel_size={tensor}` is not the number of ranks, which "
                f"is {layout.size}. Change them, or `devices` and `num_nodes`."
            )
        self._peers = tensor
        super().place(layout)

    def _lay_out(self, module: Module, group: HostGroup) -> Any:
        from reference_trainer._distributed.sharding.meshes import mesh_of

        sizes = {"data_parallel": group.size // self._peers, "tensor_parallel": self._peers}
        self._device_mesh = mesh_of(group, self.root_device.type, sizes)
        for inner in module.modules():
            if isinstance(inner, Module):
                inner.device_mesh = self._device_mesh
        return self._device_mesh.get_group("data_parallel") if self._peers > 1 else None

    def _shard(self, module: Module) -> None:
        from torch.distributed.fsdp import FullyShardedDataParallel

        if not (self.hooks.is_overridden("configure_model") or self.hooks.is_overridden("configure_sharded_model")):
            raise TypeError(
                f"`ModelParallelStrategy` needs `{type(module).__name__}.configure_model`, to shard the layers over "
                '`self.device_mesh`. Define it, or use `strategy="fsdp"`.'
            )
        if any(isinstance(layer, FullyShardedDataParallel) for layer in module.modules()):
            raise TypeError("`ModelParallelStrategy` cannot run `FullyShardedDataParallel`. Use `fully_shard`.")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_device_mesh"}


def _size(name: str, given: Size) -> Size:
    if given != "auto" and (type(given) is not int or given < 1):
        raise MisconfigurationException(f'`{name}={given!r}` is not valid. Use a whole number from 1 up, or "auto".')
    return given
