"""Fully sharded data-parallel training, on torch's FSDP2, with the arguments of Lightning's `FSDPStrategy`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import nn

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._checkpoint_io.plugins import CheckpointIO
from reference_trainer._distributed.environments import ClusterEnvironment
from reference_trainer._distributed.host_group import HostGroup
from reference_trainer._distributed.layout import Layout
from reference_trainer.accelerators import Accelerator
from reference_trainer.module import Module
from reference_trainer.strategies.parallel import DEFAULT_TIMEOUT
from reference_trainer.strategies.precision import Precision
from reference_trainer.strategies.sharded import ShardedStrategy

if TYPE_CHECKING:
    from reference_trainer._distributed.sharding.policies import Plan
    from reference_trainer._distributed.sharding.root import Root


class _Way(NamedTuple):
    reshards_after_forward: bool
    shards_over: Literal["all", "node", "none"]


_WAYS = {
    "FULL_SHARD": _Way(True, "all"),
    "SHARD_GRAD_OP": _Way(False, "all"),
    "HYBRID_SHARD": _Way(True, "node"),
    "_HYBRID_SHARD_ZERO2": _Way(False, "node"),
    "NO_SHARD": _Way(False, "none"),
}
_ALWAYS_SO = {"use_orig_params": True, "sync_module_states": True, "limit_all_gathers": True, "forward_prefetch": False}
"""Arguments of torch's first FSDP, each with the one value that describes what happens here."""
_ADVICE = {
    "param_init_fn": "Give the layers a method `reset_parameters`.",
    "process_group": "Pass a `device_mesh`.",
}


class FSDPStrategy(ShardedStrategy):
    """What `strategy="fsdp"` uses. Each rank has a part of every parameter, and of its gradient and optimizer state.

    Args:
        cpu_offload: Keep the parts, and update them, on the host.
        mixed_precision: torch's `MixedPrecision` or `MixedPrecisionPolicy`: the dtypes in which weights are gathered
            and gradients are exchanged.
        auto_wrap_policy: The layers that are gathered one at a time: a set of classes, or one of torch's policies. The
            rest is whole throughout a step.
        activation_checkpointing_policy: Likewise, the layers that keep no activations.
        sharding_strategy: "FULL_SHARD"; "SHARD_GRAD_OP", which keeps weights whole from the forward to the backward
            pass; "HYBRID_SHARD", which shards within a node; or "NO_SHARD".
        state_dict_type: "full" for a single file, or "sharded" to have each rank write its own part.
        device_mesh: A `DeviceMesh` of all ranks, or the numbers of copies and of the ranks that share each.
        kwargs: `ignored_modules` or `ignored_states`, of which every rank keeps a copy.
    """

    _mesh: Any = None

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        *,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta | None = DEFAULT_TIMEOUT,
        cpu_offload: Any = None,
        mixed_precision: Any = None,
        auto_wrap_policy: Any = None,
        activation_checkpointing: type[nn.Module] | list[type[nn.Module]] | None = None,
        activation_checkpointing_policy: Any = None,
        sharding_strategy: Any = "FULL_SHARD",
        state_dict_type: Literal["full", "sharded"] = "full",
        device_mesh: Any = None,
        **kwargs: Any,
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
        self._ignored = [*(kwargs.pop("ignored_modules", None) or ()), *(kwargs.pop("ignored_states", None) or ())]
        _refuse_without_meaning(kwargs)
        self.cpu_offload = bool(getattr(cpu_offload, "offload_params", cpu_offload))
        self.mixed_precision = _checked_dtypes(mixed_precision)
        self.auto_wrap_policy = _checked_policy("auto_wrap_policy", auto_wrap_policy)
        if activation_checkpointing is not None and activation_checkpointing_policy is not None:
            raise ValueError("Pass `activation_checkpointing_policy` or `activation_checkpointing`, not both.")
        self.activation_checkpointing_policy = _checked_policy(
            "activation_checkpointing_policy", activation_checkpointing or activation_checkpointing_policy
        )
        self.sharding_strategy = str(getattr(sharding_strategy, "name", sharding_strategy)).upper()
        if self.sharding_strategy not in _WAYS:
            raise _invalid("sharding_strategy", sharding_strategy, f"one of {', '.join(_WAYS)}")
        if state_dict_type not in ("full", "sharded"):
            raise _invalid("state_dict_type", state_dict_type, '"full" or "sharded"')
        self.saves_shards = state_dict_type == "sharded"
        self._given_mesh = device_mesh

    @property
    def model(self) -> nn.Module:
        """The outermost unit, once there is one, with torch's methods of an `FSDPModule`."""
        return self._root or self.lightning_module

    def place(self, layout: Layout) -> None:
        if self._given_mesh is not None:
            shape = tuple(getattr(self._given_mesh, "shape", self._given_mesh))
            dimensions = (2,) if _WAYS[self.sharding_strategy].shards_over == "node" else (1, 2)
            if len(shape) not in dimensions or math.prod(shape) != layout.size:
                raise _invalid("device_mesh", shape, f"two sizes that multiply to the {layout.size} ranks")
        super().place(layout)

    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        """In it, torch's `wrap(layer)` makes a unit of the layer at once."""
        from torch.distributed.fsdp.wrap import enable_wrap

        with super().model_sharded_context(), enable_wrap(wrapper_cls=self._wrap):
            yield

    def _default_backend(self) -> str:
        if self.cpu_offload and self.root_device.type == "cuda":
            return "cpu:gloo,cuda:nccl"  # Offloaded parts are gathered on the host, for a norm or a checkpoint.
        return super()._default_backend()

    def _lay_out(self, module: Module, group: HostGroup) -> None:
        from reference_trainer._distributed.sharding.meshes import mesh_of

        shape = self._given_mesh
        if hasattr(shape, "device_type"):
            self._mesh = shape
            return
        if shape is None:
            by_way = {"all": (group.size,), "node": (self.num_nodes, self._layout.devices), "none": (group.size, 1)}
            shape = by_way[_WAYS[self.sharding_strategy].shards_over]
        names = ("replicate", "shard")[-len(shape) :]
        self._mesh = mesh_of(group, self.root_device.type, dict(zip(names, shape, strict=True)))

    def _shard(self, module: Module) -> Root | None:
        from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

        from reference_trainer._distributed.sharding.policies import checkpoint_activations, shard_module

        if any(isinstance(layer, FullyShardedDataParallel) for layer in module.modules()):
            raise TypeError("`FSDPStrategy` cannot run `FullyShardedDataParallel`. Use `wrap` or `fully_shard`.")
        if (dtype := getattr(self.mixed_precision, "buffer_dtype", None)) is not None:
            _cast_buffers(module, dtype)
        checkpoint_activations(module, self.activation_checkpointing_policy)
        if isinstance(module, FSDPModule):  # Its `configure_model` has done it all.
            return None
        return shard_module(module, self._plan(), self.auto_wrap_policy)

    def _wrap(self, layer: nn.Module, **options: Any) -> nn.Module:
        from torch.distributed.fsdp import FSDPModule

        from reference_trainer._distributed.sharding.replicas import copy_whole_tensors

        if isinstance(layer, FSDPModule):  # `configure_model` runs in every entry point.
            return layer
        if options:
            raise MisconfigurationException(f"`wrap` does not support {sorted(options)} here. Use `fully_shard`.")
        copy_whole_tensors(layer, self._joined_group, self.root_device)
        return self._plan().shard_unit(layer)

    def _plan(self) -> Plan:
        from torch.distributed.fsdp import MixedPrecisionPolicy

        from reference_trainer._distributed.sharding.policies import Plan

        dtypes = self.mixed_precision or MixedPrecisionPolicy()
        if not isinstance(dtypes, MixedPrecisionPolicy):
            dtypes = MixedPrecisionPolicy(dtypes.param_dtype, dtypes.reduce_dtype)
        reshards = _WAYS[self.sharding_strategy].reshards_after_forward
        return Plan(self._mesh, reshards, self.cpu_offload, dtypes, set(_parameters_of(self._ignored)))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_mesh"}


def _invalid(name: str, given: object, fix: str) -> MisconfigurationException:
    return MisconfigurationException(f"`FSDPStrategy({name}={given!r:.100})` is not valid. Use {fix}.")


def _refuse_without_meaning(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        is_as_here = value is None or (name in _ALWAYS_SO and value is _ALWAYS_SO[name])
        if not (is_as_here or (name, getattr(value, "name", None)) == ("backward_prefetch", "BACKWARD_PRE")):
            raise MisconfigurationException(
                f"`FSDPStrategy({name}={value!r:.100})` has no meaning on FSDP2. {_ADVICE.get(name, 'Leave it out.')}"
            )


def _checked_dtypes(given: Any) -> Any:
    if given is not None and not (hasattr(given, "param_dtype") and hasattr(given, "reduce_dtype")):
        raise _invalid("mixed_precision", given, "torch's `MixedPrecision` or `MixedPrecisionPolicy`")
    if getattr(given, "keep_low_precision_grads", False):
        raise MisconfigurationException("`keep_low_precision_grads=True` has no meaning on FSDP2. Leave it out.")
    return given


def _checked_policy(name: str, given: Any) -> Any:
    if isinstance(given, type):
        return {given}
    is_classes = isinstance(given, set | frozenset | list | tuple) and all(isinstance(kind, type) for kind in given)
    if not (given is None or is_classes or callable(given) or hasattr(given, "_run_policy")):
        raise _invalid(name, given, "a set of layers' classes, or one of torch's policies")
    return given


def _parameters_of(states: Iterable[nn.Module | nn.Parameter]) -> Iterator[nn.Parameter]:
    for state in states:
        yield from state.parameters() if isinstance(state, nn.Module) else [state]


def _cast_buffers(module: nn.Module, dtype: Any) -> None:
    for layer in module.modules():
        for name, buffer in layer.named_buffers(recurse=False):
            if buffer.is_floating_point():
                setattr(layer, name, buffer.to(dtype))
