"""The folder that a sharded checkpoint is: how it is recognised, and how it comes and goes in one step.

Its head file says which folder of shards belongs to it, so replacing the head replaces the checkpoint.
"""

import os
import posixpath
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from reference_trainer._base import paths, urls
from reference_trainer._base.paths import Location
from reference_trainer._base.urls import is_url

HEAD = "checkpoint.pt"
UNFINISHED = ".ckpt-shards"
"""The ending of a hidden folder that is being written, or being deleted."""
SHARDS_NAME = re.compile(r"shards-[0-9a-f]{32}")


def inside(folder: Location, *names: str) -> Location:
    if is_url(folder):
        return "/".join([str(folder), *names])
    return Path(folder, *names)


def is_sharded_checkpoint(place: Location) -> bool:
    return not paths.is_file(place) and paths.is_file(inside(place, HEAD))


def is_checkpoint(place: Location) -> bool:
    """Whether a checkpoint has been saved there. It may have been damaged since."""
    if paths.is_file(place) or paths.is_file(inside(place, HEAD)):
        return True
    # Shards without a head are what a killed save leaves in a bucket. On a disk, they never get there without one.
    return not is_url(place) and any(map(SHARDS_NAME.fullmatch, paths.names_in(place)))


def main_file(place: Location) -> Location:
    """Return the file that has everything but a checkpoint's sharded tensors."""
    return inside(place, HEAD) if is_sharded_checkpoint(place) else place


def saved_at(place: Location) -> float:
    return paths.modified(main_file(place))


@contextmanager
def as_local(place: Location) -> Iterator[Path]:
    """Give the checkpoint's path or, for a URL, that of a temporary copy."""
    if not (is_url(place) and is_sharded_checkpoint(place)):
        with paths.as_local_file(place) as file:
            yield file
        return
    system, path = urls.file_system(str(place))
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, path.rpartition("/")[2])
        for name in system.find(path):
            file = copy / posixpath.relpath(name, path)
            file.parent.mkdir(parents=True, exist_ok=True)
            system.get_file(name, str(file))
        yield copy


def remove_checkpoint(place: Location) -> None:
    """Delete a checkpoint of either kind. Of a folder, files that someone else has put there stay."""
    if os.path.islink(place) or not is_sharded_checkpoint(place):
        paths.remove(place)
        return
    has_only_ours = all(name == HEAD or SHARDS_NAME.fullmatch(name) for name in paths.names_in(place))
    if has_only_ours and not is_url(place):
        hidden = Path(place).with_name(f".{uuid.uuid4().hex}{UNFINISHED}")
        os.rename(place, hidden)
        shutil.rmtree(hidden, ignore_errors=True)
        return
    paths.remove(inside(place, HEAD))
    remove_shards(place, but_for=set())
    if has_only_ours:
        system, path = urls.file_system(str(place))
        with suppress(OSError):  # In a bucket, a folder is gone with its last file.
            system.rmdir(path)


def remove_shards(folder: Location, but_for: set[str]) -> None:
    """Delete the folders of shards that no head names any more. What cannot be deleted now goes with the next save."""
    for name in paths.names_in(folder):
        if not SHARDS_NAME.fullmatch(name) or name in but_for:
            continue
        if is_url(folder):
            system, path = urls.file_system(str(inside(folder, name)))
            with suppress(OSError):
                for file in system.find(path):  # `rm` would take the name for a pattern.
                    system.rm_file(file)
                system.rmdir(path)
        else:
            shutil.rmtree(inside(folder, name), ignore_errors=True)


@contextmanager
def making_room(path: Path) -> Iterator[None]:
    """Let the block put a file where a sharded checkpoint is, or the other way round, which no single rename can.

    Meanwhile the old one has the name of a version 0, under which a job that is killed finds it.
    """
    aside = path.with_stem(f"{path.stem}-v0")
    while os.path.lexists(aside):
        aside = aside.with_stem(f"{aside.stem}0")
    os.rename(path, aside)
    try:
        yield
    except BaseException:
        if not os.path.lexists(path):
            os.rename(aside, path)
        raise
    remove_checkpoint(aside)
