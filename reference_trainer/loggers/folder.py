"""What the loggers that write to `<save_dir>/<name>/version_<n>` share."""

import json
import os
import re
import time
import uuid
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from reference_trainer._base import paths
from reference_trainer._base.paths import PathLike, names_in, path_or_url
from reference_trainer._base.rank_zero import rank_zero_only
from reference_trainer._base.rewinding import Rewindable
from reference_trainer._base.urls import Mirror, is_url
from reference_trainer._checkpoint_io.hparams_file import write_hparams
from reference_trainer.loggers.logger import Logger
from spec.files import replacing

TAKEN_BACK = "taken_back"
"""The folder for rows that a resumed run logs again."""
_JOBS = ".unfinished.json"


def version_folder(version: int | str) -> str:
    return version if isinstance(version, str) else f"version_{version}"


class FolderLogger(Logger, Rewindable):
    """For a `save_dir` that is a URL, it writes to a temporary folder, and uploads what has changed."""

    LOGGER_JOIN_CHAR = "-"
    NAME_HPARAMS_FILE = "hparams.yaml"
    _mirror: Mirror | None = None

    def __init__(self, save_dir: PathLike, name: str | None, version: int | str | None, prefix: str) -> None:
        super().__init__()
        self._save_dir = path_or_url(save_dir, "save_dir")
        self._name = name or ""
        self._version = version
        self._chooses_version = version is None
        self._prefix = prefix
        self.hparams: dict[str, Any] = {}

    @property
    def name(self) -> str:
        return self._name

    @property
    def version(self) -> int | str:
        """The one given, else the number after the highest that exists when this is first read."""
        if self._version is None:
            self._version = self._get_next_version()
        return self._version

    def _get_next_version(self) -> int:
        matches = (re.fullmatch(r"version_(\d+)", entry) for entry in names_in(self.root_dir))
        return max((int(match[1]) for match in matches if match), default=-1) + 1

    def share_version(self, version: int | str) -> None:
        """Take the first rank's version, since another rank would take its folder for an earlier run's."""
        self._version = version

    @property
    def save_dir(self) -> str:
        return self._save_dir

    @property
    def root_dir(self) -> str:
        return os.path.join(self.save_dir, self.name)

    @property
    def log_dir(self) -> str:
        return os.path.join(self.root_dir, version_folder(self.version))

    def log_hyperparams(self, params: Any = None, *args: Any, **kwargs: Any) -> None:
        """Add a dict or a `Namespace` to `hparams.yaml`."""
        self.hparams.update(vars(params) if isinstance(params, Namespace) else params or {})
        if not rank_zero_only.rank:
            write_hparams(self.hparams, self._hparams_file)

    def save(self) -> None:
        self._flush()
        if self._mirror is not None:
            self._mirror.push_if_cheap()

    def finalize(self, status: str) -> None:
        self.save()
        if self._mirror is not None:
            self._mirror.push()

    def read_jobs(self) -> dict[str, Any] | None:
        if self._chooses_version:
            return None
        if not paths.is_file(file := os.path.join(self.log_dir, _JOBS)):
            return {}
        with paths.as_local_file(file) as local:
            try:
                return dict(json.loads(local.read_bytes()))
            except (TypeError, ValueError):  # Without it, rows may repeat, and nothing is lost.
                return {}

    def write_jobs(self, jobs: dict[str, Any]) -> None:
        if not jobs:
            self._remove(self._local_folder / _JOBS)
            return
        with replacing(self._local_folder / _JOBS) as partial:
            partial.write_text(json.dumps(jobs), encoding="utf-8")
        self._publish()

    def _make_durable(self, files: list[Path]) -> None:
        """Have the files outlast a crash.

        A checkpoint is about to count on these: the run that resumes from it will not log their rows again.
        """
        if self._mirror is not None:
            self._mirror.try_to_push()
            return
        for path in files:
            with suppress(OSError), path.open("ab") as file:  # Not every file system can.
                os.fsync(file.fileno())

    def _publish(self) -> None:
        if self._mirror is not None:
            self._mirror.try_to_push()

    def _remove(self, file: Path) -> None:
        file.unlink(missing_ok=True)
        if self._mirror is not None:
            paths.remove(f"{self._mirror.url}/{file.relative_to(self._local_folder).as_posix()}")

    def _new_file_for_taken_back(self, suffix: str) -> Path:
        folder = self._local_folder / TAKEN_BACK
        folder.mkdir(exist_ok=True)
        return folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}{suffix}"

    def _flush(self) -> None:
        """Bring the files in `_local_folder` up to date."""

    @property
    def _local_folder(self) -> Path:
        """Where the files are written: `log_dir` itself, or its mirror if it is a URL."""
        if not is_url(self.log_dir):
            return Path(self.log_dir)
        if self._mirror is None or self._mirror.url != self.log_dir.rstrip("/"):
            self._mirror = Mirror(self.log_dir)
        return self._mirror.folder

    @property
    def _hparams_file(self) -> Path:
        return self._local_folder / self.NAME_HPARAMS_FILE

    def _prefixed(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        prefix = self._prefix and self._prefix + self.LOGGER_JOIN_CHAR
        return {f"{prefix}{name}" if prefix else name: value for name, value in metrics.items()}
