"""What the loggers that write to `<save_dir>/<name>/version_<n>` share."""

import os
import re
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reference_trainer._base.paths import PathLike, names_in, path_or_url
from reference_trainer._base.rank_zero import rank_zero_only
from reference_trainer._base.urls import Mirror, is_url
from reference_trainer._checkpoint_io.hparams_file import write_hparams
from reference_trainer.loggers.logger import Logger


def version_folder(version: int | str) -> str:
    return version if isinstance(version, str) else f"version_{version}"


class FolderLogger(Logger):
    """For a `save_dir` that is a URL, it writes to a temporary folder, and uploads what has changed."""

    LOGGER_JOIN_CHAR = "-"
    _mirror: Mirror | None = None

    def __init__(self, save_dir: PathLike, name: str | None, version: int | str | None, prefix: str) -> None:
        super().__init__()
        self._save_dir = path_or_url(save_dir, "save_dir")
        self._name = name or ""
        self._version = version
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
        names = (re.fullmatch(r"version_(\d+)", each) for each in names_in(self.root_dir))
        return max((int(name[1]) for name in names if name), default=-1) + 1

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

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Add a dict or a `Namespace` to `hparams.yaml`."""
        self.hparams.update(vars(params) if isinstance(params, Namespace) else params or {})
        if not rank_zero_only.rank:
            write_hparams(self.hparams, self._hparams_file)

    def save(self) -> None:
        self._flush()
        if self._mirror is not None:
            self._mirror.push_if_cheap()

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        if self._mirror is not None:  # A job that resumes from it will not log these rows again.
            self._flush()
            self._mirror.try_to_push()

    def finalize(self, status: str) -> None:
        self.save()
        if self._mirror is not None:
            self._mirror.push()

    def _flush(self) -> None:
        """Bring the files in `_local_folder` up to date."""

    @property
    def _local_folder(self) -> Path:
        if not is_url(self.log_dir):
            return Path(self.log_dir)
        if self._mirror is None or self._mirror.url != self.log_dir.rstrip("/"):
            self._mirror = Mirror(self.log_dir)
        return self._mirror.folder

    @property
    def _hparams_file(self) -> Path:
        return self._local_folder / "hparams.yaml"

    def _prefixed(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        prefix = self._prefix and self._prefix + self.LOGGER_JOIN_CHAR
        return {f"{prefix}{name}" if prefix else name: value for name, value in metrics.items()}
