"""A run's calls of its loggers, each with a row in the profile."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._checkpoint_io.hparams_file import plain
from reference_trainer.loggers.folder import FolderLogger

if TYPE_CHECKING:
    from reference_trainer.hyperparameters import HasHyperparameters
    from reference_trainer.loggers.logger import Logger
    from reference_trainer.trainer import Trainer
    from reference_trainer.trainer.entry_point import Run


def call_logger(trainer: Trainer, logger: Logger, method: str, /, *args: Any, **kwargs: Any) -> None:
    if trainer.is_global_zero:
        trainer.profiler.timed(f"[Logger]{type(logger).__name__}.{method}", getattr(logger, method))(*args, **kwargs)


def open_loggers(trainer: Trainer) -> None:
    """Loggers make their folders on first use, and `setup` hooks expect to find them."""
    for logger in trainer.loggers if trainer.is_global_zero else ():
        trainer.profiler.timed(f"[Logger]{type(logger).__name__}.experiment", getattr)(logger, "experiment", None)
    if trainer.world_size > 1:  # Another rank would take the first one's folder for an earlier run's.
        numbered = [logger for logger in trainer.loggers if isinstance(logger, FolderLogger)]
        versions = trainer.strategy._from_first_rank("opening the loggers", [each.version for each in numbered])
        for logger, version in zip(numbered, versions, strict=False):
            logger.share_version(version)


def describe_run(run: Run) -> None:
    """Give the loggers the hyperparameters and the module."""
    trainer = run.trainer
    if not (trainer.loggers and trainer.enable_autolog_hparams):
        return
    owners = [each for each in (run.module, run.datamodule) if each is not None and each._log_hyperparams]
    hparams = _merged(owners)
    for logger in trainer.loggers:
        if owners:
            call_logger(trainer, logger, "log_hyperparams", hparams)
        call_logger(trainer, logger, "log_graph", run.module)
        call_logger(trainer, logger, "save")


def _merged(owners: Sequence[HasHyperparameters]) -> Any:
    if len(owners) < 2:
        return owners[0].hparams_initial if owners else None
    first, second = (each.hparams_initial for each in owners)
    shared = (name for name in first if name in second and not str(name).startswith("_"))
    if clashing := [name for name in shared if plain(first[name]) != plain(second[name])]:
        raise MisconfigurationException(
            f"The module and the datamodule have different values for the hyperparameters {clashing}, and a logger "
            "can keep only one. Rename them, or pass `ignore=` or `logger=False` to `save_hyperparameters`."
        )
    return {**first, **second}
