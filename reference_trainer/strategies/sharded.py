"""What the strategies that share a module's weights out among the ranks have in common.

`_distributed/sharding` is imported where it is used, since torch's FSDP and checkpoints take a second to import.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from reference_trainer._base import meta, origins, paths, randomness, unset
from reference_trainer._base.errors import CheckpointError, MisconfigurationException
from reference_trainer._base.paths import Location, Source
from reference_trainer._base.position import Position
from reference_trainer._base.settings import Settings
from reference_trainer._base.shards import is_sharded
from reference_trainer._base.states import TrainerFn
from reference_trainer._checkpoint_io.background import AsyncCheckpointIO, finish_writes
from reference_trainer._checkpoint_io.files import as_checkpoint, open_file
from reference_trainer._checkpoint_io.plugins import TorchCheckpointIO
from reference_trainer._distributed.host_group import HostGroup
from reference_trainer._distributed.many_ranks import RankParts
from reference_trainer._distributed.sharding.predecessors import Predecessors
from reference_trainer.module import Module
from reference_trainer.strategies.parallel import ParallelStrategy

if TYPE_CHECKING:
    from reference_trainer._distributed.sharding.root import Root
    from reference_trainer._distributed.sharding.sharding import Sharding
    from reference_trainer.trainer import Trainer

_LAYOUT = "_sharded_layout"


@dataclass
class _Layout:
    """What has been done to a module. It stays with the module, which stays sharded for later calls and trainers."""

    group: HostGroup
    is_sharded: bool = False
    root: Root | None = None
    predecessors: Predecessors = field(default_factory=Predecessors)
    has_unset_memory: bool = False
    """Whether tensors have come from the meta device, and not been checked since."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module belongs to no process group."""
        return type(None), ()


class ShardedStrategy(ParallelStrategy["Sharding"]):
    """The base of `FSDPStrategy` and `ModelParallelStrategy`. It makes a process group even for one device."""

    is_sharded = True
    restore_checkpoint_after_setup = True
    saves_shards: bool
    """Whether a checkpoint is a folder with each rank's part, and not a single file."""
    _peers = 1
    """How many ranks in a row work on the same batches."""

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self.world_size // self._peers, "rank": self.global_rank // self._peers}

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """With `empty_init`, parameters are made on the meta device. Only shards go to the real one."""
        on_meta = origins.parameters_on_meta() if empty_init else nullcontext()
        with on_meta, self.precision_plugin.tensor_init_context():
            yield

    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        self._note_parameters()
        filling = meta.FillingWhole() if self.root_device.type == "cpu" else nullcontext()
        with unset.MarkingNewMemory() as marking, filling:
            yield
        self._layout_of_module.has_unset_memory |= marking.has_marked

    def setup(self, trainer: Any = None) -> None:
        """Shard the module unless an earlier call has, and give it memory on the device."""
        from reference_trainer._distributed.sharding.replicas import copy_whole_tensors

        module, group = self.lightning_module, self._joined_group
        self._check_storage()
        self.accelerator.setup(module.trainer)
        self._note_parameters()
        layout = self._layout_of_module
        if not layout.is_sharded or getattr(self.precision_plugin, "dtype", module.dtype) != module.dtype:
            self.precision_plugin.convert_module(module)
        copy_whole_tensors(module, group, self.root_device)
        if not layout.is_sharded:
            layout.root = self._shard(module)
            layout.is_sharded = True
        layout.has_unset_memory |= meta.has_meta_tensors(module)
        self.model_to_device()
        layout.predecessors.pass_attributes_on()
        self._sharding.setup(layout.root, getattr(self.precision_plugin, "scaler", None))

    def model_to_device(self) -> None:
        """All ranks draw the first one's values for a module on the meta device, and keep their own part."""
        from reference_trainer._distributed.sharding.units import Units

        module, device = self.lightning_module, self.root_device
        outermost = self._root or module
        loose = [tensor for tensor in (*module.parameters(), *module.buffers()) if not is_sharded(tensor)]
        is_placed = module.device == device and all(tensor.device == device for tensor in loose)
        if is_placed and not meta.has_meta_tensors(module):
            return
        units = Units(outermost)
        own = randomness.capture(device)
        first = self._joined_group.broadcast("initialising the weights", own)
        randomness.restore(first, device)
        meta.materialize(outermost, lambda tensor: torch.device("cpu") if units.is_offloaded(tensor) else device)
        if own != first and self.global_rank >= self._peers:  # Ranks that were seeded apart stay apart.
            randomness.restore(own, device)

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        self._layout_of_module.predecessors.refuse_in(self.optimizers, self.lightning_module)
        self._fit_optimizers()

    def teardown(self) -> None:
        """The shards stay on their devices, which their process groups are for."""
        self.precision_plugin.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._require_initialised()
        return super().training_step(*self._sharding.cast(args), **self._sharding.cast(kwargs))

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().validation_step, args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().test_step, args, kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().predict_step, args, kwargs)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """For a single file, the first rank gets whole tensors on the host, and the others ones without values."""
        return self._as_saved(super().lightning_module_state_dict())

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self._as_saved(super().optimizer_state(optimizer))

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Location, storage_options: Any = None) -> None:
        from reference_trainer._distributed.sharding.saving import ShardedSave, as_single_file

        group = self._group_for_saving()
        if not self.saves_shards:
            super().save_checkpoint(as_single_file(checkpoint, group), path, storage_options)
            return
        if storage_options is not None:
            raise TypeError("A sharded checkpoint takes no `storage_options`. Configure fsspec.")
        location = paths.location(path, "path")
        if isinstance(self.checkpoint_io, AsyncCheckpointIO):
            self.checkpoint_io.save_later(
                str(path), lambda: ShardedSave(checkpoint, location, group, copies=True).write
            )
        else:
            ShardedSave(checkpoint, location, group, copies=False).write()

    def load_checkpoint(self, path: Source, weights_only: bool | None) -> dict[str, Any]:
        """Return it with this rank's part of each sharded tensor. A `CheckpointIO` of your own reads all of it."""
        from reference_trainer._distributed.sharding.loading import Reading, shared_out

        if self._has_default_storage():
            finish_writes(self.checkpoint_io)
            opened = as_checkpoint(open_file(path, weights_only=weights_only), path)
        else:
            opened = super().load_checkpoint(path, weights_only)
        with self._joined_group.together("reading a checkpoint"):  # No rank takes it up unless all can.
            module = self.lightning_module
            trains = module.trainer.state.fn is TrainerFn.FITTING
            file = path if isinstance(path, Path) and self._has_default_storage() else None
            reading = Reading(self.global_rank, self.world_size, trains, self._may_load_in_place(path), file)
            return shared_out(opened, module.state_dict(), reading)

    def load_model_state_dict(self, checkpoint: dict[str, Any], strict: bool) -> None:
        from reference_trainer._distributed.sharding.loading import fit_weights

        fit_weights(checkpoint["state_dict"], self.lightning_module.state_dict())
        super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: dict[str, Any]) -> None:
        from reference_trainer._distributed.sharding.loading import fit_optimizer_state

        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            fit_optimizer_state(saved, optimizer)
        super().load_optimizer_state_dict(checkpoint)
        self._fit_optimizers()

    @abstractmethod
    def _lay_out(self, module: Module, group: HostGroup) -> Any:
        """Make the mesh, and return the process group of the ranks with other batches, or `None` for all ranks."""

    @abstractmethod
    def _shard(self, module: Module) -> Root | None:
        """Do whatever `configure_model` has left to the strategy."""

    @property
    def _layout_of_module(self) -> _Layout:
        group = self._joined_group
        layout: _Layout | None = vars(self.lightning_module).get(_LAYOUT)
        if layout is None or (layout.group is not group and not _has_shards(self.lightning_module, layout)):
            layout = vars(self.lightning_module)[_LAYOUT] = _Layout(group)
        if layout.group is not group:
            raise MisconfigurationException(
                "This module was sharded over a process group that has failed or been closed since. Make a new "
                "module, and give it the latest checkpoint."
            )
        return layout

    @property
    def _root(self) -> Root | None:
        layout: _Layout | None = vars(self.lightning_module).get(_LAYOUT)
        return None if layout is None else layout.root

    @property
    def _sharding(self) -> Sharding:
        assert self._parallelism is not None
        return self._parallelism

    @property
    def _joined_group(self) -> HostGroup:
        if self._group is None:
            raise MisconfigurationException(
                f"`{type(self).__name__}` has not sharded a module yet. Call `fit` or another entry point first."
            )
        return self._group

    def _new_parallelism(self, module: Module, settings: Settings, position: Position, parts: RankParts) -> Sharding:
        from reference_trainer._distributed.sharding.sharding import Sharding

        lay_out = partial(self._lay_out, module)
        return Sharding(module, self.root_device, settings, position, parts.hooks, self._peers, lay_out)

    def _note_parameters(self) -> None:
        """Note what sharding, which replaces the parameters, would lose of them."""
        layout = self._layout_of_module
        if not layout.is_sharded:
            layout.predecessors.note(self.lightning_module)
            origins.note_lost_values(self.lightning_module)

    def _complete_backward(self) -> None:
        self._sharding.after_autograd()

    def _evaluate(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._require_initialised()
        sharding = self._sharding
        return sharding.evaluation_step(partial(step, *sharding.cast(args), **sharding.cast(kwargs)))

    def _require_initialised(self) -> None:
        """This waits for the first step, since any hook before it may load or fill the weights."""
        layout = self._layout_of_module
        if layout.has_unset_memory:
            unset.require_initialised(self.lightning_module)
            layout.has_unset_memory = False

    def _may_load_in_place(self, path: Source) -> bool:
        """Whether the weights are only first values, which this checkpoint is sure to replace with its own."""
        module = self.lightning_module
        return (
            self._layout_of_module.has_unset_memory
            and str(path) == str(module.trainer.ckpt_path)
            and not self.hooks.is_replaced("on_load_checkpoint")
            and type(module).load_state_dict is torch.nn.Module.load_state_dict
            and type(self).load_model_state_dict is ShardedStrategy.load_model_state_dict
        )

    def _fit_optimizers(self) -> None:
        """torch's `foreach` and `fused` kernels refuse tensors that are not all on one mesh, or all on none."""
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                meshes = {getattr(parameter, "device_mesh", None) for parameter in group["params"]}
                for option in ("foreach", "fused") if len(meshes) > 1 else ():
                    if option in group:
                        group[option] = False
            if getattr(optimizer, "_step_supports_amp_scaling", False):  # Only the fused kernel can unscale.
                vars(optimizer)["_step_supports_amp_scaling"] = False

    def _as_saved(self, state: dict[str, Any]) -> dict[str, Any]:
        from reference_trainer._distributed.sharding.saving import whole_on_first

        group = self._group_for_saving()
        return state if self.saves_shards else whole_on_first(state, group)

    def _group_for_saving(self) -> HostGroup:
        if self._joined_group.failed:
            raise CheckpointError("A sharded module cannot be saved after a failure: each rank has only a part of it.")
        return self._joined_group

    def _has_default_storage(self) -> bool:
        storage = self.checkpoint_io
        if isinstance(storage, AsyncCheckpointIO):
            storage = storage.checkpoint_io
        return type(storage) is TorchCheckpointIO

    def _check_storage(self) -> None:
        if self.saves_shards and not self._has_default_storage():
            raise MisconfigurationException(
                f"A `{type(self.checkpoint_io).__name__}` cannot write sharded checkpoints. Leave it out, or save "
                'single files, with `save_distributed_checkpoint=False` or `state_dict_type="full"`.'
            )


def _has_shards(module: Module, layout: _Layout) -> bool:
    return layout.is_sharded or any(map(is_sharded, module.parameters()))
