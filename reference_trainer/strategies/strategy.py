"""Where the module lives, and how steps and checkpoints reach it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from reference_trainer._base.paths import Location, Source
from reference_trainer._base.position import Position
from reference_trainer._base.settings import Settings
from reference_trainer._checkpoint_io.files import as_checkpoint
from reference_trainer._checkpoint_io.plain_types import to_plain_types
from reference_trainer._checkpoint_io.plugins import CheckpointIO, TorchCheckpointIO
from reference_trainer._data.transfer import lost_batch
from reference_trainer._dispatch.default_calls import default_calls
from reference_trainer._dispatch.dispatcher import Dispatcher
from reference_trainer._distributed.environments import ClusterEnvironment
from reference_trainer._distributed.layout import Layout
from reference_trainer._distributed.many_ranks import ManyRanks
from reference_trainer._optim.configuration import SchedulerConfig, read_configuration
from reference_trainer._optim.placement import move_state_to_parameters
from reference_trainer.accelerators import Accelerator
from reference_trainer.module import Module
from reference_trainer.strategies.empty_init import EmptyInit
from reference_trainer.strategies.layer_sync import LayerSync
from reference_trainer.strategies.precision import Precision
from spec.interfaces import StrategyHooks

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer

_Value = TypeVar("_Value")


class Strategy(StrategyHooks):
    """What every strategy does. The trainer gives it its accelerator, its device and its precision."""

    accelerator: Accelerator
    cluster_environment: ClusterEnvironment
    root_device: torch.device
    precision_plugin: Precision
    lightning_module: Module
    hooks: Dispatcher
    checkpoint_io: CheckpointIO = TorchCheckpointIO()

    global_rank = local_rank = node_rank = 0
    world_size = num_nodes = 1
    is_global_zero = True
    is_parallel = False
    """Whether it can run on several processes."""
    is_sharded = False
    """Whether each process has only a part of the module."""
    layer_sync: LayerSync | None = None
    """One of the program's own, from the trainer's `plugins`."""
    launcher = None
    """Only for programs that read it: no object starts the processes here."""
    parallel_devices: list[torch.device]
    """Those of all the ranks on this node."""
    start_method = "popen"
    """Without a launcher, the script is run again for each rank. Or this names a start method of `multiprocessing`."""
    handles_gradient_accumulation = False
    """Only for programs that read it: the trainer always does that."""
    restore_checkpoint_after_setup = False
    """Whether a checkpoint is loaded after `setup`, and not before it."""
    lightning_restore_optimizer = True
    """`False` leaves it to the strategy to restore the optimizers' state."""
    wanted_accelerator: Accelerator | None = None
    wanted_devices: list[torch.device] | None = None

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
    ) -> None:
        """The arguments stand in for the trainer's own."""
        super().__init__()
        self.wanted_accelerator = accelerator
        if checkpoint_io is not None:
            self.checkpoint_io = checkpoint_io
        if precision_plugin is not None:
            self.precision_plugin = precision_plugin

    @property
    def model(self) -> torch.nn.Module:
        """The module, in whatever wraps it."""
        return self.lightning_module

    @property
    def optimizers(self) -> list[Any]:
        return self.lightning_module.trainer.optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[Any]) -> None:
        self.lightning_module.trainer.optimizers = list(optimizers)

    @property
    def lr_scheduler_configs(self) -> list[SchedulerConfig]:
        return self.lightning_module.trainer.lr_scheduler_configs

    @lr_scheduler_configs.setter
    def lr_scheduler_configs(self, configs: list[SchedulerConfig]) -> None:
        self.lightning_module.trainer.lr_scheduler_configs = list(configs)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int] | None:
        """For a `DistributedSampler` of your own, on several ranks."""
        return {"num_replicas": self.world_size, "rank": self.global_rank} if self.world_size > 1 else None

    def place(self, layout: Layout) -> None:
        """The trainer calls this on a parallel strategy, to say which of the job's processes this is."""

    def many_ranks(
        self, call: str, module: Module, settings: Settings, position: Position, **parts: Any
    ) -> ManyRanks | None:
        """Return the job's processes for one entry point, or `None` without a group. `parts` make a `RankParts`."""
        return None

    @property
    def num_processes(self) -> int:
        """How many ranks this node has."""
        return len(self.parallel_devices)

    @property
    def block_backward_sync(self) -> Callable[[], AbstractContextManager[Any]]:
        """Call this for a block in which DDP exchanges no gradients. The trainer's own accumulation does not use it."""
        model = self.model
        return model.no_sync if isinstance(model, torch.nn.parallel.DistributedDataParallel) else nullcontext

    def setup_optimizers(self, trainer: Trainer) -> None:
        """Call `configure_optimizers`, and train with what it returns from now on."""
        trainer.optimizers, trainer.lr_scheduler_configs = read_configuration(
            self.hooks.configure_optimizers(),
            automatic=self.lightning_module.automatic_optimization,
            steps_custom_schedulers=self.hooks.is_overridden("lr_scheduler_step"),
        )
        for optimizer in trainer.optimizers:  # One that the module has kept from an earlier `fit` is on the host.
            move_state_to_parameters(optimizer)

    def connect(self, module: Module, hooks: Dispatcher | None = None) -> None:
        """Without `hooks`, this only names the module for a `save_checkpoint` before any run."""
        self.lightning_module = module
        if hooks is not None:
            self.hooks = hooks
            self.precision_plugin.connect(hooks, self.root_device)

    def setup_environment(self) -> None:
        """Prepare the device, ahead of the module's `setup`."""
        self.accelerator.setup_device(self.root_device)

    def setup(self, trainer: Any = None) -> None:
        """Put the module on the device, in the run's dtype. An override gets `trainer` only if it takes it."""
        self.accelerator.setup(self.lightning_module.trainer)
        self.precision_plugin.convert_module(self.lightning_module)
        self.model_to_device()

    def model_to_device(self) -> None:
        self.lightning_module.to(self.root_device)

    def model_sharded_context(self) -> AbstractContextManager[Any]:
        """What `configure_model` runs under, besides the contexts for making tensors."""
        return nullcontext()

    def process_dataloader(self, dataloader: Any) -> Any:
        """Return what to draw batches from, in place of one of the program's loaders."""
        return dataloader

    def teardown(self) -> None:
        """Give the device's memory back."""
        self.lightning_module.cpu()
        for optimizer in self.optimizers:
            move_state_to_parameters(optimizer)
        self.precision_plugin.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """What `Trainer.init_module` enters."""
        with (
            EmptyInit() if empty_init else nullcontext(),
            self.root_device,
            self.precision_plugin.tensor_init_context(),
        ):
            yield

    def barrier(self, name: str | None = None) -> None:
        """Wait for the other processes, of which there are none."""

    def broadcast(self, obj: _Value, src: int = 0) -> _Value:
        return obj

    def reduce(self, tensor: _Value, group: Any = None, reduce_op: Any = "mean") -> _Value:
        return tensor

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Whether all the ranks say yes or, with `all=False`, any of them."""
        votes = int(self.reduce(torch.tensor(int(decision)), reduce_op="sum"))
        return votes == self.world_size if all else votes > 0

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return tensor

    @default_calls("transfer_batch_to_device", "on_after_batch_transfer")
    def batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        moved = self.hooks.transfer_batch_to_device(batch, device, dataloader_idx)
        if moved is None and batch is not None:
            raise lost_batch("transfer_batch_to_device")
        changed = self.hooks.on_after_batch_transfer(moved, dataloader_idx)
        if changed is None and moved is not None:
            raise lost_batch("on_after_batch_transfer")
        return changed

    @default_calls("precision.train_step_context", "training_step")
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.hooks.precision_train_step_context():
            return self.hooks.training_step(*args, **kwargs)

    @default_calls("precision.val_step_context", "validation_step")
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.hooks.precision_val_step_context():
            return self.hooks.validation_step(*args, **kwargs)

    @default_calls("precision.test_step_context", "test_step")
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.hooks.precision_test_step_context():
            return self.hooks.test_step(*args, **kwargs)

    @default_calls("precision.predict_step_context", "predict_step")
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.hooks.precision_predict_step_context():
            return self.hooks.predict_step(*args, **kwargs)

    @default_calls(
        "strategy.pre_backward",
        "precision.pre_backward",
        "precision.backward",
        "precision.post_backward",
        "strategy.post_backward",
    )
    def backward(self, loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> None:
        hooks, module = self.hooks, self.lightning_module
        hooks.strategy_pre_backward(loss)
        loss = hooks.precision_pre_backward(loss, module)
        hooks.precision_backward(loss, module, optimizer, *args, **kwargs)
        self._complete_backward()
        hooks.precision_post_backward(loss, module)
        hooks.strategy_post_backward(loss)

    def _complete_backward(self) -> None:
        """Do what is left to do for the gradients, before `on_after_backward` sees them."""

    @default_calls("precision.optimizer_step")
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        return self.hooks.precision_optimizer_step(optimizer, self.lightning_module, closure, *args, **kwargs)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self.lightning_module.state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return optimizer.state_dict()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Location, storage_options: Any = None) -> None:
        if self.is_global_zero:
            # `TorchCheckpointIO` converts it itself.
            stored = checkpoint if type(self.checkpoint_io) is TorchCheckpointIO else to_plain_types(checkpoint)
            self.checkpoint_io.save_checkpoint(stored, str(path), storage_options=storage_options)

    def load_checkpoint(self, path: Source, weights_only: bool | None) -> dict[str, Any]:
        given: Any = str(path) if isinstance(path, Path) else path
        options = {} if weights_only is None else {"weights_only": weights_only}  # Older plugins do not take it.
        return as_checkpoint(self.checkpoint_io.load_checkpoint(given, **options), path)

    def remove_checkpoint(self, filepath: Location) -> None:
        if self.is_global_zero:
            self.checkpoint_io.remove_checkpoint(str(filepath))

    def load_model_state_dict(self, checkpoint: dict[str, Any], strict: bool) -> None:
        self.lightning_module.load_state_dict(checkpoint["state_dict"], strict=strict)

    def load_optimizer_state_dict(self, checkpoint: dict[str, Any]) -> None:
        optimizers = self.lightning_module.trainer.optimizers
        for optimizer, state in zip(optimizers, checkpoint["optimizer_states"], strict=True):
            optimizer.load_state_dict(state)


class SingleDeviceStrategy(Strategy):
    """One process on one device: what `strategy="auto"` uses. The arguments stand in for the trainer's own."""

    root_device = torch.device("cpu")

    def __init__(
        self,
        device: torch.device | str | None = None,
        accelerator: Accelerator | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
    ) -> None:
        super().__init__(accelerator, checkpoint_io, precision_plugin)
        if device is not None:
            self.wanted_devices = [torch.device(device)]
            vars(self)["root_device"] = torch.device(device)  # A subclass may have made it a property.
