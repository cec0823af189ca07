"""What a checkpoint says of the job that wrote it, so that `ckpt_path="last"` takes up no other."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from reference_trainer._session import Session
from reference_trainer.hyperparameters import initial_hyperparameters
from reference_trainer.loggers.trackers import as_mapping, flattened

# Programs save their whole command line as hyperparameters. Those with such a word in their name say where, when and
# for how long a job runs, and may differ from one start to the next.
_CIRCUMSTANCE = re.compile(
    r"(?<![a-z])(ckpt|checkpoint|resum\w*|restart|restore|load|\w*dir|\w*path|folder|file|root|out|output|cache|url"
    r"|log|logger|logging|verbose|debug|wandb|time\w*|date|now|job|run|id|uuid|slurm|host\w*|port|rank|node|world|device"
    r"|gpu|worker|thread|epoch|step|iter|iteration|patience)s?(?![a-z])",
    re.IGNORECASE,
)


@dataclass
class Job:
    classes: list[str] = field(default_factory=list)
    """The module's class and those of its bases that the program defines. Empty if the file does not say."""
    settings: dict[str, str] = field(default_factory=dict)
    """The hyperparameters that are plain values and describe the experiment, as text."""
    is_restartable: bool = False
    """Whether it was started with `ckpt_path="last"`."""
    is_over: bool = False
    """Whether it had nothing left to train."""

    @classmethod
    def of(cls, session: Session, *, is_restartable: bool) -> Job:
        bases = type(session.module).__mro__
        ours = next(place for place, base in enumerate(bases) if base.__module__ == "reference_trainer.module")
        return cls([base.__name__ for base in bases[:ours]], _settings(session), is_restartable)

    @classmethod
    def in_checkpoint(cls, checkpoint: Mapping[str, Any], session: Session) -> Job:
        """A file without the record counts as over if it has reached this trainer's limits."""
        own = _entry(_entry(checkpoint, "loops"), "hookspec")
        if record := _entry(own, "job"):
            return cls(**{name: record[name] for name in cls.__dataclass_fields__ if name in record})
        epochs = _entry(own, "progress").get("epoch", checkpoint.get("epoch", -1) + 1)
        return cls(is_over=_has_reached_a_limit(session, epochs, checkpoint.get("global_step", 0)))

    def record(self, session: Session) -> dict[str, Any]:
        """Return what a checkpoint that is saved now holds."""
        point = session.position.resume_point()
        is_stopping = session.stopping.is_granted() and not (session.signals.caught_here or session.signals.received)
        is_over = is_stopping or _has_reached_a_limit(session, point.epoch, point.global_step)
        return asdict(self) | {"is_over": is_over}

    def name(self) -> str:
        """Return a short text that is the same at each start of this job."""
        return f"{self.classes[:1]}-{zlib.crc32(ascii(sorted(self.settings.items())).encode()):08x}"

    def has_other_module(self, earlier: Job) -> bool:
        """Whether neither module's class is the other's, or a subclass of it."""
        if not (self.classes and earlier.classes):
            return False
        return self.classes[0] not in earlier.classes and earlier.classes[0] not in self.classes

    def difference_from(self, earlier: Job) -> str | None:
        """Return what shows that `earlier` is another experiment, if anything does."""
        if self.has_other_module(earlier):
            return f"its module is a {earlier.classes[0]}, and this one a {self.classes[0]}"
        for name, value in self.settings.items():
            if earlier.settings.get(name, value) != value:
                return f"it has {name}={earlier.settings[name]}, and this one {name}={value}"
        return None


def _settings(session: Session) -> dict[str, str]:
    settings = {}
    for owner in [session.module] if session.datamodule is None else [session.datamodule, session.module]:
        # Reading an entry of a configuration can run its resolvers, which have errors of their own.
        with suppress(Exception):
            for name, value in flattened(as_mapping(initial_hyperparameters(owner))):
                if _is_plain(value) and not _CIRCUMSTANCE.search(name):
                    settings[name] = repr(list(value) if isinstance(value, tuple) else value)[:200]
    return settings


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def _entry(mapping: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    found = mapping.get(key)
    return found if isinstance(found, dict) else {}


def _has_reached_a_limit(session: Session, epochs: int, steps: int) -> bool:
    return 0 <= session.settings.max_epochs <= epochs or 0 <= session.settings.max_steps <= steps
