"""Tells a call of a requeued job from the job's other calls, although the program has started again from the top."""

from __future__ import annotations

import os
import re
import sys
import time
import zlib
from typing import TYPE_CHECKING, NamedTuple

from torch.nn.parameter import is_lazy

from reference_trainer._base.randomness import global_seed
from reference_trainer._resume.job import Job, is_circumstance
from reference_trainer._session import Session
from reference_trainer.loggers.folder import FolderLogger
from reference_trainer.loggers.logger import chooses_version

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer

_DATE_AND_TIME = re.compile(r"20\d\d[-_.]?\d\d[-_.]?\d\d[-_T/ ]?\d\d[-_:.]?\d\d([-_:.]?\d\d)?")
_CLOCK = re.compile(r"time|clock|start|^t0$|^tic$")
_DAY = 24 * 3600


class Identity(NamedTuple):
    """Checksums that are the same at each start of the job."""

    command: str
    """Of the command line."""
    experiment: str
    """Of the entry point, the module and its hyperparameters."""
    place: str
    """Of the folders that it writes to, and of the seed. A script may make those up at each start."""


def identify(trainer: Trainer, session: Session, *, is_new_module: bool) -> Identity:
    """Call this before `setup`. A module that has been in a call may have counted or measured things since."""
    module = session.module
    job = Job.of(session, is_restartable=False)
    experiment: list[object] = [session.fn.value, job.classes, sorted(job.settings.items())]
    if is_new_module:
        shapes = [tuple(parameter.shape) for parameter in module.parameters() if not is_lazy(parameter)]
        experiment += [shapes, _numbers_of(module), _numbers_of(session.datamodule)]
    chosen = [trainer.default_root_dir, *(getattr(saver, "dirpath", None) for saver in trainer.checkpoint_callbacks)]
    folders = [re.sub(r"version_[0-9_]+", "", str(folder)) for folder in chosen]  # As made from a logger's `log_dir`.
    for logger in trainer.loggers:
        if isinstance(logger, FolderLogger):
            folders.append(logger.root_dir if chooses_version(logger) else logger.log_dir)
    command = [*map(os.path.basename, sys.argv[:1]), *sys.argv[1:]]  # The script may be a copy in a scratch folder.
    return Identity(
        _checksum(_timeless(command)), _checksum(experiment), _checksum([_timeless(folders), global_seed()])
    )


def _numbers_of(owner: object) -> list[tuple[str, float]]:
    """Return its settings that are plain attributes, which a search need not have saved as hyperparameters."""
    numbers = [(name, value) for name, value in getattr(owner, "__dict__", {}).items() if type(value) in (int, float)]
    return sorted(
        (name, value)
        for name, value in numbers
        if not (name.startswith("_") or is_circumstance(name) or _is_time(name, value))
    )


def _is_time(name: str, value: float) -> bool:
    return time.time() - _DAY < value < time.time() + _DAY or (type(value) is float and bool(_CLOCK.search(name)))


def _timeless(texts: list[str]) -> list[str]:
    """Leave out the time of the start, which scripts and Hydra name folders after."""
    return [_DATE_AND_TIME.sub("", text) for text in texts]


def _checksum(value: object) -> str:
    return f"{zlib.crc32(ascii(value).encode()):08x}"
