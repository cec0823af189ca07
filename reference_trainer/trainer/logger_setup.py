"""What the loggers are given before the first step."""

import itertools
from typing import Any

from reference_trainer._base import paths
from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._checkpoint_io.hparams_file import plain
from reference_trainer._distributed.environments import SLURMEnvironment
from reference_trainer._session import Session
from reference_trainer.hyperparameters import CLASS_KEY, HasHyperparameters, logs_hyperparameters
from reference_trainer.loggers import CSVLogger, TensorBoardLogger
from reference_trainer.loggers.folder import FolderLogger
from reference_trainer.loggers.tensorboard import tensorboard_is_installed

_JOB_FOLDERS: set[str] = set()
"""Those that this process has given to default loggers, which may not have made them yet."""


def default_logger(folder: str) -> FolderLogger:
    """Return the logger of a trainer that is given none. In a SLURM job, its version is the job's id."""
    logger = TensorBoardLogger(folder) if tensorboard_is_installed() else CSVLogger(folder)
    if (job := SLURMEnvironment.job_id()) is None:
        return logger
    for count in itertools.count(1):
        logger.share_version(job if count == 1 else f"version_{job}_{count}")
        if not (logger.log_dir in _JOB_FOLDERS or paths.exists(logger.log_dir)):
            break
    _JOB_FOLDERS.add(logger.log_dir)
    return logger


def open_loggers(session: Session) -> None:
    """Loggers make their folders on first use, and `setup` hooks expect to find them."""
    loggers, ranks = session.settings.loggers, session.ranks
    # wandb can follow only those TensorBoard writers that are made after its run has begun.
    for logger in () if ranks.rank else sorted(loggers, key=lambda each: not _is_wandbs(each)):
        session.profiler.timed(f"[Logger]{type(logger).__name__}.experiment", getattr)(logger, "experiment", None)
    if ranks.size > 1:  # Another rank would take the first one's folder for an earlier run's.
        numbered = [logger for logger in loggers if isinstance(logger, FolderLogger)]
        versions = ranks.from_first("opening the loggers", [each.version for each in numbered])
        for logger, version in zip(numbered, versions, strict=False):
            logger.share_version(version)


def _is_wandbs(logger: object) -> bool:
    """Told by name, since it may be Lightning's class."""
    return any(kind.__name__ == "WandbLogger" for kind in type(logger).__mro__)


def describe_run(session: Session) -> None:
    """Give the loggers the hyperparameters and the module."""
    owners = [each for each in (session.module, session.datamodule) if each is not None and logs_hyperparameters(each)]
    hparams = _merged(owners)
    if owners and CLASS_KEY in hparams:
        hparams = {name: value for name, value in hparams.items() if name != CLASS_KEY}
    for logger in session.settings.loggers:
        if owners:
            session.loggers.call(logger, "log_hyperparams", hparams)
        session.loggers.call(logger, "log_graph", session.module)
        session.loggers.call(logger, "save")


def _merged(owners: list[HasHyperparameters]) -> Any:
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
