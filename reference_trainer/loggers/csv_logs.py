"""Metrics as a CSV file."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from reference_trainer._base.paths import PathLike
from reference_trainer._base.rewinding import Mark
from reference_trainer.loggers.csv_file import CSVFile, RowPlace, checksum_of_row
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

    def mark_position(self, *, durable: bool) -> Mark | None:
        if self._experiment is None:
            return None
        with suppress(OSError):  # The mark then holds the rows that are waiting.
            self._flush()
        if durable and self._experiment.file.path.exists():
            self._make_durable([self._experiment.file.path])
        end = self._experiment.file.end()
        waiting = [{name: _plain(value) for name, value in row.items()} for row in self._experiment.metrics]
        return {
            "folder": self.log_dir,
            "rows": end.rows,
            "last_row": checksum_of_row(end.last_row),
            "waiting": waiting,
            "logged": self._experiment.rows_logged,
        }

    def rewind_to(self, mark: Mark, until: Mark | None, *, is_restart: bool) -> None:
        is_same_folder = mark["folder"] == self.log_dir
        if not (mark["rows"] or is_same_folder):  # Without a row, nothing else identifies the table.
            return
        table = self.experiment
        table.save()
        new_file = partial(self._new_file_for_taken_back, ".csv")
        end = None if until is None else RowPlace(until["rows"], until["last_row"])
        if table.file.cut_out(RowPlace(mark["rows"], mark["last_row"]), end, new_file, searches=is_same_folder):
            table.count_from(mark["logged"])
            table.metrics += mark["waiting"]
            table.save()
            self._publish()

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

    @property
    def rows_logged(self) -> int:
        """The step of the next row that is given none."""
        return self._rows_logged

    def count_from(self, rows_logged: int) -> None:
        self._rows_logged = rows_logged

    @property
    def file(self) -> CSVFile:
        """The file at `metrics_file_path`, which programs assign."""
        if self._file.path != Path(self.metrics_file_path):
            self._file = CSVFile(Path(self.metrics_file_path))
        return self._file

    def save(self) -> None:
        if not self.metrics:
            return
        try:
            self.file.append(self.metrics)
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


def _plain(value: Any) -> Any:
    """Return the value, or the text that its cell would have if a checkpoint could not hold it."""
    return value if value is None or type(value) in (int, float, str) else str(value)
