"""Has the loggers of a requeued job go on in the folders and runs that they had."""

from __future__ import annotations

import itertools
import os
from typing import Any

from reference_trainer._base import paths
from reference_trainer._base.rewinding import Mark, Rewindable
from reference_trainer._base.urls import is_url
from reference_trainer._session import Session
from reference_trainer.loggers.folder import FolderLogger, version_folder
from reference_trainer.loggers.logger import chooses_version
from reference_trainer.trainer.requeueing.journal import Entry, Run, absolute


def reserve_version(logger: Any) -> None:
    """The elements of an array start at the same moment, and would all take the same next version."""
    if not isinstance(logger, FolderLogger) or is_url(logger.root_dir) or vars(logger).get("_version") is not None:
        return
    first = logger.version
    for version in itertools.count(first) if isinstance(first, int) else ():
        try:
            os.makedirs(os.path.join(logger.root_dir, version_folder(version)))
        except FileExistsError:
            if not os.path.isdir(logger.root_dir):
                raise
        else:
            logger.share_version(version)
            return


def run_of(logger: Any) -> Run | None:
    """Return where an open logger writes."""
    if isinstance(logger, FolderLogger):
        return Run(version=logger.version, save_dir=absolute(logger.save_dir), name=logger.name)
    version = logger.version if _is_wandb(logger) or _is_mlflow(logger) else None
    return Run(version=version) if isinstance(version, str) else None


def go_on_in(logger: Any, run: Run) -> None:
    """Call this before the call opens the logger. A tracker's run that the program has opened or named stays."""
    state = vars(logger)
    if isinstance(logger, FolderLogger) and "save_dir" in run:
        _go_on_in_folder(logger, run)
    elif _is_wandb(logger) and state.get("_experiment") is None:
        state["_wandb_init"]["id"] = state["_wandb_init"].get("id") or run["version"]
    elif _is_mlflow(logger):
        state["_run_id"] = state["_run_id"] or run["version"]


def _go_on_in_folder(logger: FolderLogger, run: Run) -> None:
    if run_of(logger) == run:
        return
    if not paths.exists(os.path.join(run["save_dir"], run["name"], version_folder(run["version"]))):
        return
    state = vars(logger)
    if state.get("_experiment") is not None:  # The program has logged something of its own, into a new version.
        logger.finalize("success")
        state["_experiment"] = None
    if absolute(logger.save_dir) != run["save_dir"]:
        state["_save_dir"] = run["save_dir"]
    state["_name"] = run["name"]
    logger.share_version(run["version"])


# These two go by what Lightning's loggers have too, since `replace_lightning` leaves those in place.
def _is_wandb(logger: Any) -> bool:
    return "_wandb_init" in vars(logger)


def _is_mlflow(logger: Any) -> bool:
    return "_mlflow_client" in vars(logger) and "_run_id" in vars(logger)


def marks(session: Session) -> list[Mark | None]:
    """Return where each log stands."""
    return [
        session.loggers.call(logger, "mark_position", durable=False) if isinstance(logger, Rewindable) else None
        for logger in session.settings.loggers
    ]


def take_back(session: Session, entry: Entry) -> None:
    """Remove the rows of a call that is about to be made again from its start.

    A log with a fixed version may have another job's rows after those, so their end has to be known.
    """
    ends = entry.log_ends or [None] * len(entry.log_starts)
    for logger, start, end in zip(session.settings.loggers, entry.log_starts, ends, strict=False):
        is_own_log = chooses_version(logger)
        if isinstance(logger, Rewindable) and start is not None and (is_own_log or end is not None):
            session.loggers.call(logger, "rewind_to", start, None if is_own_log else end, is_restart=True)
