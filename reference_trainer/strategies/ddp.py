"""Data-parallel training: one process for each device, each with a copy of the module."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.randomness import global_seed, seed_everything, seeds_workers
from reference_trainer._base.states import TrainerFn
from reference_trainer.strategies.strategy import Strategy
from reference_trainer.utilities.rank_zero import rank_zero_only

if TYPE_CHECKING:
    from reference_trainer._distributed.layout import Layout
    from reference_trainer._distributed.replica import Replica
    from reference_trainer.trainer.entry_point import Run

_Value = TypeVar("_Value")

_SETTINGS = (
    *("find_unused_parameters", "static_graph", "gradient_as_bucket_view", "bucket_cap_mb"),
    *("broadcast_buffers", "forward_sync_buffers"),
)


class DDPStrategy(Strategy):
    """What `strategy="ddp"` uses. On one device it makes no process group, and exchanges nothing.

    Args:
        process_group_backend: By default "nccl" on CUDA, and "gloo" on the CPU. Or one for each kind of device, as in
            "cpu:gloo,cuda:nccl".
        timeout: How long a rank waits for the others, when they meet and in each collective.
        settings: `find_unused_parameters`, `static_graph`, `gradient_as_bucket_view`, `bucket_cap_mb` and
            `broadcast_buffers` (or `forward_sync_buffers`), for torch's `DistributedDataParallel`.
    """

    _layout: Layout
    _replica: Replica | None = None
    _latest_replica: Replica | None = None
    """It outlives `fit`, for a checkpoint that is saved afterwards."""
    _is_profiled = False

    def __init__(
        self, *, process_group_backend: str | None = None, timeout: timedelta = timedelta(minutes=30), **settings: Any
    ) -> None:
        known = inspect.signature(DistributedDataParallel).parameters.keys() & _SETTINGS
        if unknown := sorted(settings.keys() - known):
            raise MisconfigurationException(f"`DDPStrategy` does not support {unknown}. Leave them out.")
        if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
            raise MisconfigurationException(f"`DDPStrategy(timeout={timeout!r})` is not valid. Use a `timedelta`.")
        self.process_group_backend = process_group_backend
        self.timeout = timeout
        self.settings = settings

    @property
    def model(self) -> torch.nn.Module:
        return self.lightning_module if self._replica is None else self._replica

    def setup(self) -> None:
        super().setup()
        if self._ranks is None or self._replica is not None:
            return
        from reference_trainer._distributed.replica import copy_from_first_rank

        module = self.lightning_module
        if module.trainer.state.fn is TrainerFn.FITTING and self._needs_wrapping():
            self._wrap()
        else:
            copy_from_first_rank([*module.parameters(), *module.buffers()])

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        step = partial(super().training_step, *args, **kwargs)
        if self._ranks is not None and self._needs_wrapping():
            self._wrap()
        if self._replica is None:
            return step()
        if self._is_profiled and self._replica.buffers_are_due():
            self.barrier("a profiled step")
        if not self.lightning_module.automatic_optimization:
            return self._replica.manual_step(step)
        closes_window, has_pending = self._closes_window(), self._replica.has_own_gradients
        result = self._replica.step(step, exchange=closes_window)
        if result is None and closes_window and has_pending:
            self._before_late_update()
        return result

    def pre_backward(self, loss: Tensor) -> None:
        if self._replica is None:
            return
        # Otherwise, waiting for a slower rank would hide in the backward pass's exchange.
        if self._is_profiled and self._replica.require_backward_grad_sync and self._closes_window():
            self.barrier("a profiled backward pass")
        if not self.lightning_module.automatic_optimization:
            self._replica.expect_backward(loss)
        if self._ranks is not None and not self._replica.has_own_gradients:
            self._ranks.count_exchange()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Path) -> None:
        if self.is_global_zero:
            super().save_checkpoint(checkpoint, path)

    def barrier(self, name: str | None = None) -> None:
        if self._ranks is not None and not self._ranks.failed:
            self._ranks.meet(f"a barrier ({name})" if name else "a barrier")

    def broadcast(self, obj: _Value, src: int = 0) -> _Value:
        return obj if self._ranks is None else self._ranks.broadcast("`broadcast`", obj, src)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self._ranks is None:
            return tensor
        from reference_trainer._distributed import tensors

        return tensors.reduce(self._ranks, torch.as_tensor(tensor, device=self.root_device), group, reduce_op)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """The result has a leading dimension with one entry for each process."""
        if self._ranks is None:
            return (tensor if sync_grads else tensor.detach()).unsqueeze(0)
        from reference_trainer._distributed import tensors

        return tensors.all_gather(self._ranks, tensor, group, sync_grads)

    def _place(self, layout: Layout) -> None:
        self._layout, self._ranks, self.root_device = layout, None, self.parallel_devices[layout.local_rank]
        self.global_rank, self.local_rank, self.node_rank = (
            layout.rank,
            layout.local_rank,
            layout.rank // layout.devices,
        )
        self.world_size, self.num_nodes, self.is_global_zero = layout.size, layout.nodes, layout.rank == 0
        if layout.size > 1:
            rank_zero_only.rank = layout.rank
            self.process_group_backend = self.process_group_backend or (
                "nccl" if self.root_device.type == "cuda" else "gloo"
            )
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

    @contextmanager
    def _session(self, run: Run) -> Iterator[None]:
        if self.world_size == 1:
            yield
            return
        from reference_trainer._distributed import job, metrics, profiles
        from reference_trainer._distributed import many_ranks as agreement

        trainer = run.trainer
        if seeds_workers():  # Their seeds come from the generator's state, which Lightning resets at this point.
            seed_everything(global_seed(), workers=True, verbose=False)
        self.accelerator.setup_device(self.root_device)
        ranks = self._ranks = job.join(self._layout, str(self.process_group_backend), self.timeout)
        with ExitStack() as self._cleanup:
            self._cleanup.enter_context(ranks.watched())
            self._cleanup.callback(self._unwrap)
            trainer._metrics.sharing, run.agreement = metrics.SharedMetrics(run, ranks), agreement.Agreement(run, ranks)
            self._is_profiled = profiles.begin(ranks, trainer.profiler, self.local_rank, f"`Trainer.{run.fn}`")
            try:
                yield
            except SystemExit as stop:
                if stop is ranks.agreed_exit:  # The first rank to exit has the launcher end the others.
                    self.barrier("exiting")
                raise
            profiles.finish(ranks, trainer.profiler, f"the end of `Trainer.{run.fn}`")

    def _needs_wrapping(self) -> bool:
        module = self.lightning_module
        if self._replica is None:  # Torch refuses a module with nothing to train.
            return any(each.requires_grad for each in module.parameters())
        return self._replica.is_outgrown(look_for_new=not module.trainer._progress.batches)

    def _wrap(self) -> None:
        from reference_trainer._distributed import batch_norm, replica

        assert self._ranks is not None
        module, trainer = self.lightning_module, self.lightning_module.trainer
        if self.settings.get("static_graph") and (
            trainer.accumulate_grad_batches > 1 or not module.automatic_optimization
        ):
            raise MisconfigurationException(
                "`static_graph=True` works with neither accumulation nor manual optimization. Leave it out."
            )
        if self._replica is None and trainer.sync_batchnorm:
            self._cleanup.enter_context(batch_norm.synchronized(module))
        self._unwrap()
        self._replica = self._latest_replica = replica.Replica(module, self.root_device, self.settings)
        self._ranks.before_closing = self._unwrap

    def _unwrap(self) -> None:
        if self._replica is not None and self._ranks is not None:
            self._replica.release()
            self._replica = self._ranks.before_closing = None

    def _closes_window(self) -> bool:
        trainer = self.lightning_module.trainer
        return trainer._progress.last_batch or (trainer._progress.batches + 1) % trainer.accumulate_grad_batches == 0

    def _before_evaluation(self) -> None:
        if self._replica is not None:
            self._replica.share_buffers()  # Or each shard would be judged with its own running statistics.

    def _before_late_update(self) -> None:
        if self._replica is not None:
            self.barrier("a window that ends without a backward pass")
            self._replica.exchange_pending()

    def __getstate__(self) -> dict[str, Any]:
        live = ("_ranks", "_replica", "_latest_replica", "_cleanup")
        return {name: value for name, value in vars(self).items() if name not in live}
