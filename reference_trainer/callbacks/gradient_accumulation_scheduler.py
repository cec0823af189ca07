"""Changes the size of the accumulation window from epoch to epoch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer.callbacks.callback import Callback
from reference_trainer.module import Module

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer


class GradientAccumulationScheduler(Callback):
    """`scheduling={4: 2}` accumulates two batches from epoch 4 on, counted from 0, and none before."""

    def __init__(self, scheduling: Mapping[int, int]) -> None:
        super().__init__()
        pairs = scheduling.items() if isinstance(scheduling, Mapping) else ()
        if not pairs or not all(type(at) is type(size) is int and at >= 0 and size >= 1 for at, size in pairs):
            raise MisconfigurationException(
                f"`scheduling` must map epochs from 0 up to numbers of batches from 1 up, not {scheduling!r:.100}."
            )
        self.scheduling = {0: 1, **scheduling}
        self.epochs = sorted(self.scheduling)
        self._latest_size = 1

    def going_to_accumulate_grad_batches(self) -> bool:
        return max(self.scheduling.values()) > 1

    def get_accumulate_grad_batches(self, epoch: int) -> int:
        return self.scheduling[max(start for start in self.scheduling if start <= epoch)]

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        if stage == "fit" and not pl_module.automatic_optimization:
            raise MisconfigurationException(
                f"`{type(self).__name__}` does not apply to manual optimization. Accumulate in `training_step`."
            )
        if stage == "fit" and trainer.accumulate_grad_batches not in (1, self._latest_size):
            raise MisconfigurationException(f"Give `accumulate_grad_batches` or a `{type(self).__name__}`, not both.")

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._apply(trainer)  # An epoch that is resumed has no start hook.

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._apply(trainer)

    def _apply(self, trainer: Trainer) -> None:
        trainer.accumulate_grad_batches = self._latest_size = self.get_accumulate_grad_batches(trainer.current_epoch)
