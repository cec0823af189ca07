"""Metrics as a CSV file."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from reference_trainer._base.paths import PathLike
from reference_trainer.loggers.csv_file import CSVFile
from reference_trainer.loggers.folder import FolderLogger
from reference_trainer.loggers.logger import rank_zero_experiment


class CSVLogger(FolderLogger):
    """Writes `metrics.csv` and `hparams.yaml` to `<save_dir>/<name>/version_<n>`.

    Args:
        version: A number, or the folder's whole name. If that version has a `metrics.csv`, rows are added to it.
        prefix: Goes before each metric's name, with a hyphen.
        flush_logs_every_n_steps: For rows from your own calls of `log_metrics`. The trainer's are written at once.
    """

    def __init__(
        self,
        save_dir: PathLike,
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        prefix: str = "",
        flush_logs_every_n_steps: int = 100,
    ) -> None:
        super().__init__(save_dir, name, version, prefix)
        self._flush_every = flush_logs_every_n_steps
        self._experiment: MetricsFile | None = None

    @property
    @rank_zero_experiment
    def experiment(self) -> MetricsFile:
        if self._experiment is None:
            self._local_folder.mkdir(parents=True, exist_ok=True)
            if self._mirror is not None:
                self._mirror.fetch("metrics.csv")
                self.log_hyperparams({})  # A bucket has no empty folders, and the version must be seen as taken.
            self._experiment = MetricsFile(self.log_dir if self._mirror is None else str(self._local_folder))
        return self._experiment

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self.experiment.log_metrics(self._prefixed(metrics), step)
        if self._experiment is not None and len(self._experiment.metrics) >= self._flush_every:
            self.save()

    def _flush(self) -> None:
        if self._experiment is not None:
            self._experiment.save()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) if self._mirror is None else {**vars(self), "_experiment": None}


class MetricsFile:
    """A table whose sorted columns grow as new names appear. `metrics` holds the rows that are not written yet."""

    def __init__(self, log_dir: str) -> None:
        self.log_dir = log_dir
        self.metrics_file_path = str(Path(log_dir, "metrics.csv"))
        self.metrics: list[dict[str, Any]] = []
        self._rows_logged = 0
        self._file = CSVFile(Path(self.metrics_file_path))

    def log_metrics(self, metrics_dict: Mapping[str, Any], step: int | None = None) -> None:
        row = {_cell(str(name)): _cell(value) for name, value in metrics_dict.items()}
        self.metrics.append({**row, "step": self._rows_logged if step is None else step})
        self._rows_logged += 1

    def save(self) -> None:
        if not self.metrics:
            return
        if self._file.path != Path(self.metrics_file_path):
            self._file = CSVFile(Path(self.metrics_file_path))
        try:
            self._file.append(self.metrics)
        except PermissionError as error:  # On Windows, a spreadsheet locks the file that it shows.
            if not self._file.path.exists():
                raise
            warnings.warn(f"{self._file.path} is locked ({error.strerror}). Rows wait until it is not.", stacklevel=1)
        else:
            self.metrics = []


def _cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets the apostrophe that marks it as text."""
    if isinstance(value, str) and (value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))):
        return f"'{value}"
    return value.item() if isinstance(value, Tensor) else value
