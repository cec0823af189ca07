"""Torch's `FullyShardedDataParallel` and `fully_shard`, which put other tensors in the parameters' places."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch

from conformance.watching.integration import Integration
from conformance.watching.runtime.static import attributes_of, is_a
from conformance.watching.sensors.engines import EngineLayout, Kept
from conformance.watching.sensors.models import children_of


class FullyShardedDataParallel(Integration):
    """The wrapper. It joins its unit's parameters into one flat tensor, of which each rank keeps a share."""

    modules = ("torch.distributed.fsdp",)

    def attach(self, module: ModuleType) -> None:
        self._wrapper_class: type = module.FullyShardedDataParallel

    def unwrap(self, module: torch.nn.Module) -> torch.nn.Module | None:
        return dict(children_of(module)).get("_fsdp_wrapped_module") if is_a(module, self._wrapper_class) else None

    def describe(self, modules: Iterable[torch.nn.Module], layout: EngineLayout) -> None:
        for module in modules:
            handle = attributes_of(module).get("_handle") if is_a(module, self._wrapper_class) else None
            if handle is not None:
                self._describe_unit(attributes_of(module), handle.flat_param, layout)

    def _describe_unit(self, unit: dict[str, Any], flat: Any, layout: EngineLayout) -> None:
        originals = attributes_of(flat).get("_params")  # With `use_orig_params`, the optimizer has these.
        for index, place in enumerate(attributes_of(flat)["_param_infos"]):
            if originals is None:
                layout.kept.append(Kept(place.module, place.param_name, flat))
            else:
                layout.kept.append(Kept(place.module, place.param_name, originals[index], flat))
        between_nodes = unit.get("_inter_node_pg")
        ranks = unit["world_size"] * (1 if between_nodes is None else between_nodes.size())
        layout.is_data_parallel |= ranks == torch.distributed.get_world_size()
        layout.is_sharded = True
        layout.hides_gradients |= originals is not None


class FullyShard(Integration):
    """`fully_shard`. The optimizer has sharded parameters, and the graph has gathered ones, whose memory is freed."""

    modules = ("torch.distributed.fsdp",)

    def attach(self, module: ModuleType) -> None:
        self._module_class: type = module.FSDPModule

    def describe(self, modules: Iterable[torch.nn.Module], layout: EngineLayout) -> None:
        for module in modules:
            if is_a(module, self._module_class):
                for parameter in _parameters_of(module):
                    place = parameter["_module_info"]
                    kept = Kept(
                        place.module, place.param_name, parameter["sharded_param"], parameter.get("_unsharded_param")
                    )
                    layout.kept.append(kept)
                    for other, name in zip(place.shared_modules, place.shared_param_names, strict=True):
                        layout.kept.append(kept._replace(module=other, name=name))


def _parameters_of(module: Any) -> list[dict[str, Any]]:
    """Return the attributes of each of a unit's `FSDPParam`s."""
    state = attributes_of(module._get_fsdp_state())  # noqa: SLF001 (torch has no public name for it)
    groups = state.get("_fsdp_param_groups") or [state.get("_fsdp_param_group")]
    return [attributes_of(parameter) for group in groups if group is not None for parameter in group.fsdp_params]
