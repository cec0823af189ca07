"""Metrics as a CSV file."""

from __future__ import annotations

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from reference_trainer.loggers.folder import FolderLogger
from reference_trainer.loggers.logger import rank_zero_experiment
from reference_trainer.paths import PathLike, replacing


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
            Path(self.log_dir).mkdir(parents=True, exist_ok=True)
            self._experiment = MetricsFile(self.log_dir)
        return self._experiment

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self.experiment.log_metrics(self._prefixed(metrics), step)
        if self._experiment is not None and len(self._experiment.metrics) >= self._flush_every:
            self.save()

    def save(self) -> None:
        if self._experiment is not None:
            self._experiment.save()


class MetricsFile:
    """A table whose sorted columns grow as new names appear. `metrics` holds the rows that are not written yet."""

    def __init__(self, log_dir: str) -> None:
        self.log_dir = log_dir
        self.metrics_file_path = str(Path(log_dir, "metrics.csv"))
        self.metrics: list[dict[str, Any]] = []
        self._rows_logged = 0

    def log_metrics(self, metrics_dict: Mapping[str, Any], step: int | None = None) -> None:
        row = {_cell(str(name)): _cell(value) for name, value in metrics_dict.items()}
        self.metrics.append({**row, "step": self._rows_logged if step is None else step})
        self._rows_logged += 1

    def save(self) -> None:
        if not self.metrics:
            return
        path = Path(self.metrics_file_path)
        columns = self._widen(path, {name for row in self.metrics for name in row})
        with path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, columns).writerows(self.metrics)
        self.metrics = []

    @staticmethod
    def _widen(path: Path, names: set[str]) -> list[str]:
        """Give the file a column for each name, and return its header. Another run may have written it, so look."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+", newline="", encoding="utf-8-sig") as file:
            file.seek(0)
            reader = csv.DictReader(file)
            columns = list(reader.fieldnames or ())
            if names.issubset(columns):
                return columns
            rows = list(reader)
        columns = sorted(names.union(columns))
        with replacing(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            writer.writerows(rows)
        return columns


def _cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets the apostrophe that marks it as text."""
    if isinstance(value, str) and (value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))):
        return f"'{value}"
    return value.item() if isinstance(value, Tensor) else value
