"""What the first rank of a spawned call hands back to the process that made the call."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import torch

from reference_trainer._base.batches import move_to_device
from reference_trainer.callbacks import ModelCheckpoint
from reference_trainer.loggers.folder import FolderLogger
from reference_trainer.module import Module

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer

_METRICS = ("callback", "logged", "progress_bar")


@dataclass
class Results:
    returned: Any
    stopped_by: BaseException | None
    """The `SystemExit` or `KeyboardInterrupt` that has ended the call."""
    weights: dict[str, Any]
    position: dict[str, Any]
    metrics: dict[str, dict[str, torch.Tensor]]
    savers: list[dict[str, Any]]
    stoppers: dict[str, dict[str, Any]]
    versions: list[int | str]

    @classmethod
    def of(cls, trainer: Trainer, returned: Any, stopped_by: BaseException | None) -> Self:
        assert trainer.lightning_module is not None
        across_calls = trainer._across_calls  # noqa: SLF001
        published = across_calls.metrics.publish()
        return cls(
            returned=returned,
            stopped_by=stopped_by,
            weights=trainer.lightning_module.cpu().state_dict(),
            position=across_calls.position.state_dict(),
            metrics={name: _on_host(getattr(published, name)) for name in _METRICS},
            savers=[_on_host(saver.state_dict()) for saver in _savers(trainer)],
            stoppers={each.state_key: _on_host(each.state_dict()) for each in trainer.early_stopping_callbacks},
            versions=[logger.version for logger in _numbered_loggers(trainer)],
        )

    def apply_to(self, trainer: Trainer, module: Module) -> None:
        if left_out := module.load_state_dict(self.weights, strict=False).unexpected_keys:
            warnings.warn(
                f"The ranks have {len(left_out)} weights that the module lacks in this process, such as "
                f"{left_out[0]!r}, so only checkpoints have them. Build those layers before the call.",
                stacklevel=1,
            )
        across_calls = trainer._across_calls  # noqa: SLF001
        across_calls.position.load_state_dict(self.position)
        across_calls.metrics.clear()
        for name, values in self.metrics.items():
            getattr(across_calls.metrics, name).update(values)
        for saver, state in zip(_savers(trainer), self.savers, strict=False):
            saver.dirpath = state["dirpath"]
            saver.load_state_dict(state)
        for stopper in trainer.early_stopping_callbacks:
            if stopper.state_key in self.stoppers:
                stopper.load_state_dict(self.stoppers[stopper.state_key])
        for logger, version in zip(_numbered_loggers(trainer), self.versions, strict=False):
            logger.share_version(version)


def _savers(trainer: Trainer) -> list[ModelCheckpoint]:
    return [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]


def _numbered_loggers(trainer: Trainer) -> list[FolderLogger]:
    return [each for each in trainer.loggers if isinstance(each, FolderLogger)]


def _on_host(values: Any) -> Any:
    return move_to_device(values, torch.device("cpu"))
