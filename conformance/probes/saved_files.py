"""Reads what a trainer's own checkpointing has left."""

import os
from pathlib import Path
from typing import Any

from conformance.contract import Controls
from conformance.ledger import Ledger
from conformance.probes.states import numbers
from conformance.trace import Kind


def note_saved_files(ledger: Ledger, controls: Controls, folder: Path) -> None:
    """Write to the ledger which checkpoints there are, and which the trainer calls best and last.

    Each file is named by its path in `folder`, and known by the number of updates behind its weights.
    """
    folder = folder.resolve()
    ranking = controls.ranking()

    def name(path: Any) -> str | None:
        if not path:
            return None
        # Only the folder is resolved, so that a link keeps its own name.
        return Path(os.path.relpath(Path(path).parent.resolve() / Path(path).name, folder)).as_posix()

    # The first rank may be in its next call by now, and replacing the files.
    is_later_rank = ledger.scenario.ranks > 1 and os.environ["RANK"] != "0"
    paths = [] if is_later_rank else sorted(controls.checkpoints())
    ledger.add(
        Kind.FILES,
        updates={name(path): _updates(controls, path) for path in paths},
        models={
            name(path): dict(numbers(controls.saved_weights(path)))
            for path in paths
            if ledger.scenario.backbone and path.exists()
        },
        links={name(path): path.readlink().is_absolute() for path in paths if path.is_symlink()},
        best=name(ranking.best),
        best_score=None if ranking.best_score is None else float(ranking.best_score),
        last=name(ranking.last),
    )


def _updates(controls: Controls, path: Path) -> int | None:
    """Return the number of updates behind a file's weights."""
    if not path.exists():  # A link to nothing.
        return None
    return next(int(value) for key, value in controls.saved_weights(path).items() if key.endswith("updates"))
