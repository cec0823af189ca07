"""Metrics as an MLflow run."""

from __future__ import annotations

import importlib
import json
import os
import re
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote, urlparse

from reference_trainer._base.rewinding import Mark
from reference_trainer._checkpoint_io.hparams_file import write_hparams
from reference_trainer.loggers.logger import rank_zero_experiment
from reference_trainer.loggers.trackers import TrackerLogger, as_mapping, client_package, flattened

_STATUSES = {"success": "FINISHED", "finished": "FINISHED", "failed": "FAILED"}
_JOBS = "trainer.unfinished"
_ALLOW_FILES = "MLFLOW_ALLOW_FILE_STORE"
_LONGEST_PARAMETER = 250  # What every release of MLflow takes.

_Point = tuple[str, int, str]
"""A metric's name, step and value. The value is text, so that a NaN equals itself."""


def _mlflow() -> Any:
    return client_package("mlflow", "MLFlowLogger")


@contextmanager
def _file_store_allowed() -> Iterator[None]:
    """Let MLflow open a store of files, which it refuses unless a variable is set. It keeps a store once opened.

    That is the only store that works with `mlflow-skinny` alone, and so the default here.
    """
    if _ALLOW_FILES in os.environ:
        yield
        return
    os.environ[_ALLOW_FILES] = "true"
    try:
        yield
    finally:
        del os.environ[_ALLOW_FILES]


class MLFlowLogger(TrackerLogger):
    """Logs to a run that starts on first use. It needs the `mlflow` or the `mlflow-skinny` package.

    Args:
        tracking_uri: A server or a database. By default `MLFLOW_TRACKING_URI`, or else files in `save_dir`.
        log_model: Send checkpoints as artifacts: "all", or with `True` those kept at the end.
        prefix: Goes before each metric's name, with a hyphen.
        artifact_location: For an experiment that does not exist yet.
        run_id: A run to go on with.
        synchronous: Whether to wait for each row to be stored. By default, as MLflow is configured.
    """

    _marked_at = 0
    """The time of the latest mark, in milliseconds. Every later value gets a later one."""
    _stored_ahead: Counter[_Point] | None = None
    """The values that an earlier attempt stored after the checkpoint that this one has resumed from."""

    def __init__(
        self,
        experiment_name: str = "lightning_logs",
        run_name: str | None = None,
        tracking_uri: str | None = None,
        tags: Mapping[str, Any] | None = None,
        save_dir: str | None = "./mlruns",
        log_model: bool | Literal["all"] = False,
        prefix: str = "",
        artifact_location: str | None = None,
        run_id: str | None = None,
        synchronous: bool | None = None,
    ) -> None:
        super().__init__(log_model, prefix)
        self.tags = tags
        self._tracking_uri = str(tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or f"file:{save_dir}")
        self._experiment_name = experiment_name
        self._run_name = run_name
        self._artifact_location = artifact_location
        self._run_id = run_id
        self._chooses_version = run_id is None
        self._experiment_id: str | None = None
        self._batch_options = {} if synchronous is None else {"synchronous": synchronous}
        with _file_store_allowed():
            self._mlflow_client = _mlflow().MlflowClient(self._tracking_uri)

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        """The `MlflowClient`. Its methods take `logger.run_id`."""
        client = self._mlflow_client
        if self._experiment_id is None:
            _mlflow().set_tracking_uri(self._tracking_uri)  # Artifacts that a server proxies are found through it.
            run = self._new_run() if self._run_id is None else client.get_run(self._run_id)
            self._run_id = run.info.run_id
            self._experiment_id = run.info.experiment_id
        return client

    def _new_run(self) -> Any:
        client = self._mlflow_client
        name = self._experiment_name
        found = client.get_experiment_by_name(name)
        is_usable = found is not None and found.lifecycle_stage != "deleted"
        experiment_id = found.experiment_id if is_usable else client.create_experiment(name, self._artifact_location)
        tags = dict(self.tags or {})
        if self._run_name is not None:
            tags["mlflow.runName"] = self._run_name
        return client.create_run(
            experiment_id, tags=importlib.import_module("mlflow.tracking.context.registry").resolve_tags(tags)
        )

    @property
    def run_id(self) -> str | None:
        _ = self.experiment
        return self._run_id

    @property
    def experiment_id(self) -> str | None:
        _ = self.experiment
        return self._experiment_id

    @property
    def name(self) -> str | None:
        return self.experiment_id

    @property
    def version(self) -> str | None:
        return self.run_id

    @property
    def save_dir(self) -> str | None:
        """The folder of a store that is made of files."""
        parts = urlparse(self._tracking_uri)
        return unquote(parts.path) if parts.scheme == "file" else None

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        param = _mlflow().entities.Param
        found = [param(name, str(value)[:_LONGEST_PARAMETER]) for name, value in flattened(as_mapping(params))]
        self.experiment.log_batch(self.run_id, params=found, **self._batch_options)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        now = max(int(time.time() * 1000), self._marked_at + 1)
        row = []
        for name, value in self._prefixed(metrics).items():
            if isinstance(value, str):
                warnings.warn(f"MLflow takes only numbers, so {name!r} is left out.", stacklevel=1)
                continue
            if (allowed := re.sub(r"[^\w/. -]", "", name)) != name:
                warnings.warn(
                    f"MLflow refuses the name {name!r}, so it gets {allowed!r}.", RuntimeWarning, stacklevel=1
                )
            if not self._is_stored((allowed, step or 0, repr(float(value)))):
                row.append(_mlflow().entities.Metric(allowed, float(value), now, step or 0))
        self.experiment.log_batch(self.run_id, metrics=row, **self._batch_options)

    def _is_stored(self, point: _Point) -> bool:
        """Whether an earlier attempt has stored the point. Each of those answers for one point only."""
        if not self._stored_ahead or not self._stored_ahead[point]:
            return False
        self._stored_ahead[point] -= 1
        return True

    def mark_position(self, *, durable: bool) -> Mark | None:
        if self._experiment_id is None:
            return None
        if durable:
            _mlflow().flush_async_logging()
        self._marked_at = max(int(time.time() * 1000), self._marked_at + 1)
        # What is stored ahead has an earlier time than this mark, and is still to come.
        ahead = list((self._stored_ahead or Counter()).elements())
        return {"run": self._run_id, "time": self._marked_at, "ahead": ahead}

    def rewind_to(self, mark: Mark, until: Mark | None, *, is_restart: bool) -> None:
        """MLflow cannot delete a value, so those that it has already are not sent again."""
        if mark["run"] != self.run_id:
            return
        client = self.experiment
        self._marked_at = max(self._marked_at, mark["time"])
        self._stored_ahead = Counter(map(tuple, mark["ahead"]))
        for name in client.get_run(self.run_id).data.metrics:
            later = (found for found in client.get_metric_history(self.run_id, name) if found.timestamp > mark["time"])
            self._stored_ahead.update((name, found.step, repr(found.value)) for found in later)

    def read_jobs(self) -> dict[str, Any] | None:
        if self._chooses_version:
            return None
        return dict(json.loads(self.experiment.get_run(self.run_id).data.tags.get(_JOBS, "{}")))

    def write_jobs(self, jobs: dict[str, Any]) -> None:
        if jobs:
            self.experiment.set_tag(self.run_id, _JOBS, json.dumps(jobs))
        else:
            self.experiment.delete_tag(self.run_id, _JOBS)

    def finalize(self, status: str = "success") -> None:
        if self._experiment_id is not None:
            self._send_kept_checkpoints()
            self.experiment.set_terminated(self.run_id, _STATUSES.get(status, status))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy in another process has to open the store there."""
        vars(self).update(state)
        with _file_store_allowed():
            self._mlflow_client = _mlflow().MlflowClient(self._tracking_uri)

    def _send_checkpoint(self, file: Path, about: dict[str, Any], saver: dict[str, Any], aliases: list[str]) -> None:
        self.experiment.log_artifact(self.run_id, str(file), file.stem)
        with tempfile.TemporaryDirectory() as folder:
            write_hparams({**about, "Checkpoint": next(iter(saver.values()))}, Path(folder, "metadata.yaml"))
            Path(folder, "aliases.txt").write_text(str(aliases), encoding="utf-8")
            self.experiment.log_artifacts(self.run_id, folder, file.stem)
