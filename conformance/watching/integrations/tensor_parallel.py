"""`DTensor` parameters, whose mesh says which ranks train one model, and which of those need the same batches."""

import re
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch

from conformance.watching.integration import Integration
from conformance.watching.runtime.static import is_a
from conformance.watching.runtime.torch_private import without_dispatch_modes, without_overrides
from conformance.watching.sensors.engines import EngineLayout
from conformance.watching.sensors.models import own_parameters

_SPLITS_SEQUENCES = re.compile(r"(^|_)(cp|sp)(_|$)")
"""The usual names of a mesh's dimension whose ranks each take a part of the same batch."""


class TensorParallel(Integration):
    """Follows layers that are split between ranks.

    It comes after `fully_shard`'s integration, which says in `layout.kept` what that has sharded.
    """

    modules = ("torch.distributed.tensor",)

    def attach(self, module: ModuleType) -> None:
        self._tensor_class: type = module.DTensor

    def describe(self, modules: Iterable[torch.nn.Module], layout: EngineLayout) -> None:
        sharded_for_data = {(id(kept.module), kept.name): kept.parameter for kept in layout.kept}
        meshes: dict[tuple[int, bool], Any] = {}
        for module in modules:
            for name, tensor in own_parameters(module):
                parameter: Any = sharded_for_data.get((id(module), name), tensor)
                if is_a(parameter, self._tensor_class):
                    meshes[id(parameter.device_mesh), (id(module), name) in sharded_for_data] = parameter
        for (_, is_for_data), parameter in meshes.items():
            mesh = parameter.device_mesh
            splits_sequences = any(_SPLITS_SEQUENCES.search(name) for name in mesh.mesh_dim_names or ())
            layout.is_data_parallel |= mesh.size() == torch.distributed.get_world_size() and not splits_sequences
            if not is_for_data:
                layout.same_batch_as.update(_ranks_of(mesh, last_dimension_only=False))
            elif _is_also_tensor_parallel(parameter):
                layout.same_batch_as.update(_ranks_of(mesh, last_dimension_only=True))


def _is_also_tensor_parallel(parameter: Any) -> bool:
    """Return whether the last dimension of a fully sharded parameter's mesh is not one of `fully_shard`'s own.

    Its own are a `Shard`, or a `Replicate` and a `Shard`.
    """
    placements = parameter.placements
    return len(placements) > (2 if placements[0].is_replicate() else 1)


def _ranks_of(mesh: Any, *, last_dimension_only: bool) -> list[int]:
    with without_overrides(), without_dispatch_modes():
        ranks = mesh.mesh
        if last_dimension_only:
            ranks = ranks[tuple(mesh.get_coordinate()[:-1])]
        return list(ranks.flatten().tolist())
