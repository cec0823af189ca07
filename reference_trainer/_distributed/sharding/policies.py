"""Applies `FSDPStrategy`'s arguments to a module: which layers are units, and how they are sharded."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.shards import is_sharded
from reference_trainer._distributed.sharding.root import Root


@dataclass
class Plan:
    """How every unit is sharded."""

    mesh: DeviceMesh
    reshards_after_forward: bool
    offloads: bool
    dtypes: MixedPrecisionPolicy
    ignored: set[nn.Parameter]
    """Those of which every rank keeps a copy."""

    def shard(self, layer: nn.Module, leave_out: Iterable[nn.Parameter] = (), **options: Any) -> nn.Module:
        """Make the layer a unit, less the parameters that are to stay whole. `options` are for `fully_shard`."""
        offload = CPUOffloadPolicy(pin_memory=self.mesh.device_type == "cuda") if self.offloads else OffloadPolicy()
        options = {"mesh": self.mesh, "mp_policy": self.dtypes, "offload_policy": offload, **options}
        scalars = {parameter for parameter in layer.parameters() if not parameter.dim()}  # FSDP cannot split one.
        if ignored := (self.ignored | scalars | set(leave_out)) & set(layer.parameters()):
            _require_ignoring()
            options["ignored_params"] = ignored
        fully_shard(layer, **options)
        return layer

    def shard_unit(self, layer: nn.Module, leave_out: Iterable[nn.Parameter] = ()) -> nn.Module:
        return self.shard(layer, leave_out, reshard_after_forward=self.reshards_after_forward)


def shard_module(module: Any, plan: Plan, policy: Any) -> Root:
    """Make a unit of each layer that the policy chooses, and a `Root` of the rest."""
    for layer in chosen_layers(module, policy):
        if not isinstance(layer, FSDPModule):
            plan.shard_unit(layer, leave_out=_tied_to_outside(layer, module))
    # A manual step runs outside the root, and could not use a sharded parameter that no layer has.
    loose = [] if module.automatic_optimization else list(module.parameters(recurse=False))
    remaining = {parameter for parameter in module.parameters() if not is_sharded(parameter)}
    users = [layer for layer in module.modules() if not remaining.isdisjoint(layer.parameters())]
    dtypes = MixedPrecisionPolicy(plan.dtypes.param_dtype, plan.dtypes.reduce_dtype, cast_forward_inputs=False)
    root = Root(module, plan.dtypes.param_dtype)
    plan.shard(root, loose, mp_policy=dtypes)
    root.gather_on_demand(users)
    return root


def checkpoint_activations(module: nn.Module, policy: Any) -> None:
    """Have the chosen layers keep no activations, and run again in the backward pass. Their names stay as they are."""
    for layer in chosen_layers(module, policy):
        vars(layer)["forward"] = partial(_checkpointed, layer.forward)


def chosen_layers(module: nn.Module, policy: Any) -> list[nn.Module]:
    """Return the layers that a policy of torch's, or a collection of classes, names. Inner ones come first."""
    if policy is None:
        return []
    asks = _as_function(policy, module)
    chosen: list[nn.Module] = []
    taken: set[Tensor] = set()
    seen: set[nn.Module] = set()

    def size_left(layer: nn.Module) -> int:
        return sum(parameter.numel() for parameter in layer.parameters() if parameter not in taken)

    def visit(layer: nn.Module) -> None:
        seen.add(layer)
        if not asks(module=layer, recurse=True, nonwrapped_numel=size_left(layer)):
            return
        for child in layer.children():
            if child not in seen and not isinstance(layer, nn.MultiheadAttention):  # It never calls its `out_proj`.
                visit(child)
        can_be_called = layer is not module and type(layer).forward is not nn.Module.forward
        if can_be_called and asks(module=layer, recurse=False, nonwrapped_numel=size_left(layer)):
            chosen.append(layer)
            taken.update(layer.parameters())

    visit(module)
    return chosen


def _require_ignoring() -> None:
    if "ignored_params" not in inspect.signature(fully_shard).parameters:
        raise MisconfigurationException(
            f"torch {torch.__version__} cannot leave a parameter out of a unit. That is needed if one is ignored, "
            "has no dimensions, is tied across units, or is held directly by a module that optimizes manually. "
            "Upgrade to torch 2.7 or later."
        )


def _as_function(policy: Any, root: nn.Module) -> Callable[..., bool]:
    """Return the policy in the oldest of torch's forms, which is asked whether to go into a layer, and to take it."""
    if isinstance(policy, set | frozenset | list | tuple):
        return lambda module, recurse, nonwrapped_numel: recurse or isinstance(module, tuple(policy))
    if not hasattr(policy, "_run_policy"):
        function: Callable[..., bool] = policy
        return function
    options = policy._run_policy(root, set(), {})  # noqa: SLF001 (torch's policy objects have no public method)
    if names := sorted({name for own in options.values() for name in own}):
        raise MisconfigurationException(
            f"A policy sets {names} for single layers, which `FSDPStrategy` does not support. Call `fully_shard` on "
            "those layers in `configure_model`."
        )
    return lambda module, recurse, nonwrapped_numel: recurse or module in options


def _tied_to_outside(layer: nn.Module, module: nn.Module) -> set[nn.Parameter]:
    """Return the layer's parameters that others use too. A unit around all their users has to hold those."""
    inner = set(layer.modules())
    outside = (other.parameters(recurse=False) for other in module.modules() if other not in inner)
    return set(layer.parameters()).intersection(parameter for parameters in outside for parameter in parameters)


def _checkpointed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
