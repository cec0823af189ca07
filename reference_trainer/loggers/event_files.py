"""Finds a run's TensorBoard event files, and cuts them back."""

import os
import shutil
from pathlib import Path

from reference_trainer._base import paths


def event_files(folder: paths.Location) -> list[str]:
    """Return the run's files, relative to its folder.

    `add_scalars` makes a subfolder for each name. One with an `hparams.yaml` is another run's.
    """
    names = paths.names_in(folder)
    found = [name for name in names if "tfevents" in name]
    for subfolder in set(names).difference(found):
        inside = paths.names_in(os.path.join(folder, subfolder))
        if "hparams.yaml" not in inside:
            found += [f"{subfolder}/{name}" for name in inside if "tfevents" in name]
    return sorted(found)


def move_tail(file: Path, size: int, target: Path) -> None:
    """Leave the first `size` bytes in `file`, and put the events that follow them into `target`."""
    with file.open("rb") as source, target.open("wb") as rest:
        source.seek(size)
        shutil.copyfileobj(source, rest)
    os.truncate(file, size)


def highest_step(files: list[Path]) -> int:
    """Return the highest step of any value in the files, or -1 if they have none."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader  # Optional.

    events = (event for file in files for event in LegacyEventFileLoader(str(file)).Load())
    return max((event.step for event in events if event.HasField("summary")), default=-1)
