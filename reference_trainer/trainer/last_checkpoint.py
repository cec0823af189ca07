"""Which file `ckpt_path="last"` means: this job's latest, and never another experiment's."""

import os
import warnings
from collections.abc import Iterator

from reference_trainer._base import paths
from reference_trainer._base.errors import CheckpointError
from reference_trainer._base.paths import Location
from reference_trainer._checkpoint_io.folders import saved_at
from reference_trainer._resume.job import Job, batches_of_call
from reference_trainer._session import Session
from reference_trainer.callbacks import Checkpoint, ModelCheckpoint
from reference_trainer.loggers.folder import version_folder
from reference_trainer.loggers.logger import chooses_version


def last_to_evaluate(savers: list[Checkpoint], session: Session) -> Location | None:
    found = _newest_first([path for saver in savers for path in saver.last_checkpoints()])
    if found:
        return found[0]
    if not session.position.total_batches:
        raise CheckpointError(
            '`ckpt_path="last"` finds no checkpoint, and this trainer has not trained the module. Give a path, or a '
            "`ModelCheckpoint` with the `dirpath` that has the `last.ckpt`."
        )
    warnings.warn('`ckpt_path="last"` finds no checkpoint, so the weights are used as they are.', stacklevel=1)
    return None


def last_to_resume(savers: list[Checkpoint], session: Session, job: Job) -> Location | None:
    """Return the file to go on from, or `None` for a job's first start. Refuse where that cannot be told."""
    keepers = [saver for saver in savers if isinstance(saver, ModelCheckpoint)]
    last = _own_last([path for saver in savers for path in saver.last_checkpoints()], session, job)
    if last is not None and any(saver.save_last for saver in keepers):
        return last

    # The job may have died before its first `last.ckpt`, or keep that file less current than the others.
    named = [found for saver in keepers for found in _own_named(saver, session, job)]
    candidates = [path for path, earlier in named if earlier.is_restartable]
    if last is not None:
        candidates.append(last)
    if candidates:
        return _newest_first(candidates)[0]
    for path, earlier in named:
        if not earlier.is_over:
            raise CheckpointError(
                f'`ckpt_path="last"` finds no `last.ckpt`, but {path} is from a run that may not have finished. To go '
                "on from it, pass it as `ckpt_path`. To start afresh, pass none, or use another `dirpath`."
            )

    for saver in keepers:
        _refuse_beside_unfinished_version(saver, session, job)
    warnings.warn('`ckpt_path="last"` finds no checkpoint, so none is loaded.', stacklevel=1)
    return None


def furthest_of_call(savers: list[ModelCheckpoint], folders: list[str], call: str, *, after: int) -> Location | None:
    """Return the latest file that one `fit` of a SLURM job has saved there, if it is from more batches than `after`."""
    furthest = None
    for saver, folder in zip(savers, folders, strict=False):
        for files in (_newest_first(saver.last_checkpoints(folder)), saver.named_checkpoints(folder)):
            for path in files:
                if (batches := batches_of_call(path, call)) is None:
                    continue
                if batches > after:
                    furthest = path
                    after = batches
                break
    return furthest


def _own_last(found: list[Location], session: Session, job: Job) -> Location | None:
    differences = {}
    for path in _newest_first(found):
        differences[path] = job.difference_from(Job.in_file(path, session))
        if differences[path] is None:
            return path
    for path, difference in differences.items():
        refuse_other_experiment(str(path), difference)
    return None


def refuse_other_experiment(path: str, difference: str | None) -> None:
    if difference is not None:
        raise CheckpointError(
            f'`ckpt_path="last"` finds {path}, which is from another experiment: {difference}. Give each experiment '
            "a `dirpath` of its own. To go on from that file all the same, pass it as `ckpt_path`."
        )


def _own_named(saver: ModelCheckpoint, session: Session, job: Job) -> Iterator[tuple[Location, Job]]:
    """Yield the latest of this job's files that have a name from the saver's template, if there is one."""
    for path in saver.named_checkpoints():
        earlier = Job.in_file(path, session)
        if job.difference_from(earlier) is None:
            yield path, earlier
            return


def _refuse_beside_unfinished_version(saver: ModelCheckpoint, session: Session, job: Job) -> None:
    """A logger's new version brings a new folder at each start, and nothing tells a restart from the next experiment.

    Two experiments can differ in anything, such as a constant in the script. So such a run is never taken up unasked.
    """
    for logger in filter(chooses_version, session.settings.loggers):
        for version, folder in _in_other_versions(saver.dirpath or "", version_folder(logger.version or 0)):
            for path in (_newest_first(saver.last_checkpoints(folder)) or saver.named_checkpoints(folder))[:1]:
                earlier = Job.in_file(path, session)
                if not (earlier.is_over or job.has_other_module(earlier)):
                    raise CheckpointError(
                        f'`ckpt_path="last"` would start afresh in a new folder, but {path} is from a run that has not '
                        f"finished. If that is this job, give the logger {version!r} as its version or run id, or "
                        "`ModelCheckpoint` that folder as `dirpath`, and every restart finds it. If it is not, give "
                        "this job a `dirpath` of its own, or pass no `ckpt_path`."
                    )


def _in_other_versions(dirpath: str, version: str) -> Iterator[tuple[str, str]]:
    """Yield each other version, the highest first, with what `dirpath` would be in it."""
    parent, found, inside = f"{dirpath.replace(os.sep, '/')}/".rpartition(f"/{version}/")
    for name in sorted(paths.names_in(parent) if found else (), key=lambda name: (len(name), name), reverse=True):
        if name != version:
            yield name, f"{parent}/{name}/{inside}".rstrip("/")


def _newest_first(found: list[Location]) -> list[Location]:
    """A bucket's times are whole seconds, and a later version has the longer or the greater name."""
    return sorted(found, key=lambda path: (saved_at(path), len(str(path)), str(path)), reverse=True)
