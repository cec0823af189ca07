"""What a checkpoint says of the job that wrote it, so that `ckpt_path="last"` takes up no other."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from reference_trainer._base.paths import Location
from reference_trainer._checkpoint_io.peeking import peek
from reference_trainer._session import Session
from reference_trainer.hyperparameters import initial_hyperparameters
from reference_trainer.loggers.trackers import as_mapping, flattened

# Programs save their whole command line as hyperparameters. These say where, when and for how long a job runs, and
# may differ from one start to the next. They are matched against the name in snake case, with `/` between its levels.
_CIRCUMSTANCES = re.compile(
    r"""
    ckpt | checkpoint_?(path|dir|file)?$ | resum | restart | worker | wandb | slurm | prefetch | pin_memory | progress
    | (^|/) (loggers?|logging|paths|hydra|callbacks) /
    | (^|[/_]) (dir|dirpath|folder|root|uuid|timestamp|date|now|pid|host(name)?|port|commit|git|notes?|comment) $
    | (^|[/_]) (tags|verbose|debug|compile|patience|cpus|gpus|devices?|threads|num_proc|num_nodes|world_size) $
    | (^|/) (out|output|log|save|cache|tmp|scratch|results?) (_\w*(path|file))? $
    | (^|/) (path|id|(local_|global_|node_)rank|(run|job|array|task)_(id|name)|start(ed)?(_time|_at)?) $
    | (^|/) ((max|min|num|n|total)_)? (train_)? (epochs|steps|iters|iterations|time) $
    | (^|/) (log|logging|save|eval|val|test|print|check_val) _ \w*
      (every|interval|freq|steps|epochs?|top_k|last|level|batch_size)
    """,
    re.VERBOSE,
)


@dataclass
class Job:
    """What tells one experiment from another, and whether it has finished. Checkpoints store these fields by name."""

    classes: list[str] = field(default_factory=list)
    """The module's class and those of its bases that the program defines. Empty if the file does not say."""
    settings: dict[str, str] = field(default_factory=dict)
    """The hyperparameters that are plain values and describe the experiment, as text."""
    optimizers: list[str] = field(default_factory=list)
    """The class and the rates of each, as `configure_optimizers` gave them, and the number of ranks."""
    is_restartable: bool = False
    """Whether it was started with `ckpt_path="last"`."""
    is_over: bool = False
    """Whether it had nothing left to train."""
    slurm_call: str = ""
    """Names the SLURM job and this `fit` in it, if the job can be requeued."""
    is_requeued: bool = False
    """Whether it went on from what it had saved before a requeue."""

    @classmethod
    def of(cls, session: Session, *, is_restartable: bool) -> Job:
        """Describe the job that the session runs."""
        bases = type(session.module).__mro__
        ours = next(place for place, base in enumerate(bases) if base.__module__ == "reference_trainer.module")
        return cls([base.__name__ for base in bases[:ours]], _settings(session), is_restartable=is_restartable)

    @classmethod
    def in_checkpoint(cls, checkpoint: Mapping[str, Any], session: Session) -> Job:
        """Read the job that wrote a checkpoint. Without a record, it is over if it has reached this run's limits."""
        own = _entry(_entry(checkpoint, "loops"), "hookspec")
        if record := _entry(own, "job"):
            return cls(**{name: record[name] for name in cls.__dataclass_fields__ if name in record})
        epochs = _entry(own, "progress").get("epoch", checkpoint.get("epoch", -1) + 1)
        return cls(is_over=_has_reached_a_limit(session, epochs, checkpoint.get("global_step", 0)))

    @classmethod
    def in_file(cls, path: Location, session: Session) -> Job:
        return cls.in_checkpoint(peek(path) or {}, session)

    def record(self, session: Session) -> dict[str, Any]:
        """Return what a checkpoint that is saved now holds."""
        return asdict(self) | {"is_over": is_over(session)}

    def note_optimizers(self, session: Session) -> None:
        """Note the optimizers, once `configure_optimizers` has run.

        The number of ranks comes first, because programs scale their rates by it.
        """
        self.optimizers = [f"{session.ranks.size} ranks"]
        for optimizer in session.settings.optimizers:
            rates = [group.get("initial_lr", group.get("lr")) for group in optimizer.param_groups]
            self.optimizers.append(
                f"{type(optimizer).__name__} at {[rate for rate in rates[:1] if type(rate) is float]}"
            )

    def name(self, folders: list[str]) -> str:
        """Return a short text that is the same at each start of this job. `folders` are those of its checkpoints."""
        identity = (self.classes[-1:], sorted(self.settings.items()), self.optimizers, folders)
        return f"{zlib.crc32(ascii(identity).encode()):08x}"

    def has_other_module(self, earlier: Job) -> bool:
        """Whether neither module's class is the other's, or a subclass of it."""
        if not (self.classes and earlier.classes):
            return False
        return self.classes[0] not in earlier.classes and earlier.classes[0] not in self.classes

    def difference_from(self, earlier: Job) -> str | None:
        """Return what shows that `earlier` is another experiment, if anything does."""
        # A subclass may be the same module with a patch. But it would train nothing at all after a finished run.
        is_variant = earlier.is_over and bool(earlier.classes) and earlier.classes[:1] != self.classes[:1]
        if is_variant or self.has_other_module(earlier):
            return f"its module is a {earlier.classes[0]}, and this one a {self.classes[0]}"
        for name, value in self.settings.items():
            if earlier.settings.get(name, value) != value:
                return f"it has {name}={earlier.settings[name]}, and this one {name}={value}"
        if self.optimizers and earlier.optimizers[:1] == self.optimizers[:1] and earlier.optimizers != self.optimizers:
            return (
                f"it began with {', '.join(earlier.optimizers[1:])}, and this one with {', '.join(self.optimizers[1:])}"
            )
        return None


def is_over(session: Session) -> bool:
    """Whether a checkpoint that is saved now leaves nothing to train."""
    point = session.position.resume_point()
    is_stopping = session.stopping.is_granted() and not (session.signals.caught_here or session.signals.received)
    return is_stopping or _has_reached_a_limit(session, point.epoch, point.global_step)


def is_circumstance(name: str) -> bool:
    """Whether a setting of that name may differ from one start of a job to the next."""
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower()
    return bool(_CIRCUMSTANCES.search(snake_case))


def batches_of_call(path: Location, slurm_call: str) -> int | None:
    """Return after how many training batches the file was saved, or `None` if that call did not save it."""
    own = _entry(_entry(peek(path) or {}, "loops"), "hookspec")
    if _entry(own, "job").get("slurm_call") != slurm_call:
        return None
    return _entry(own, "progress").get("total_batches")


def _settings(session: Session) -> dict[str, str]:
    """Return the hyperparameters that describe the experiment, as text."""
    settings = {}
    for owner in (session.datamodule, session.module):
        if owner is None:
            continue
        # Reading an entry of a configuration can run its resolvers, which have errors of their own.
        with suppress(Exception):
            for name, value in flattened(as_mapping(initial_hyperparameters(owner))):
                if _is_plain(value) and not is_circumstance(name):
                    settings[name] = _as_text(value)
    return settings


def _as_text(value: Any) -> str:
    """Return a hyperparameter's value in the form in which jobs are compared.

    Of an absolute path only the name counts, since a job may copy its data to a scratch folder of its own.
    """
    if isinstance(value, str) and os.path.isabs(value):
        value = os.path.basename(value.rstrip("/"))
    return repr(list(value) if isinstance(value, tuple) else value)[:200]


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def _entry(mapping: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    found = mapping.get(key)
    return found if isinstance(found, dict) else {}


def _has_reached_a_limit(session: Session, epochs: int, steps: int) -> bool:
    return 0 <= session.settings.epoch_limit <= epochs or 0 <= session.settings.max_steps <= steps
