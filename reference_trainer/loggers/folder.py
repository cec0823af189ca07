"""What the loggers that write to `<save_dir>/<name>/version_<n>` share."""

import os
import re
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reference_trainer._base.paths import PathLike, local_path
from reference_trainer._base.rank_zero import rank_zero_only
from reference_trainer._checkpoint_io.hparams_file import write_hparams
from reference_trainer.loggers.logger import Logger


def version_folder(version: int | str) -> str:
    return version if isinstance(version, str) else f"version_{version}"


class FolderLogger(Logger):
    def __init__(self, save_dir: PathLike, name: str | None, version: int | str | None, prefix: str) -> None:
        self._save_dir = local_path(save_dir, "save_dir")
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
            names = (re.fullmatch(r"version_(\d+)", each.name) for each in Path(self.root_dir).glob("version_*"))
            self._version = max((int(name[1]) for name in names if name), default=-1) + 1
        return self._version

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

    @property
    def _hparams_file(self) -> Path:
        return Path(self.log_dir, "hparams.yaml")

    def _prefixed(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        return {f"{self._prefix}-{name}" if self._prefix else name: value for name, value in metrics.items()}
