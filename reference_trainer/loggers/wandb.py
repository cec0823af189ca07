"""Metrics as a run of Weights & Biases."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from torch import nn

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.paths import PathLike
from reference_trainer._base.rank_zero import rank_zero_only
from reference_trainer._base.rewinding import Mark
from reference_trainer._base.urls import is_url
from reference_trainer._checkpoint_io.hparams_file import plain
from reference_trainer.loggers.logger import rank_zero_experiment
from reference_trainer.loggers.trackers import TrackerLogger, as_mapping, client_package

_STEP = "trainer/global_step"
_ROW = "_row"
"""Numbers the rows. The run's summary keeps the latest, so a resumed run knows how many are stored."""
_JOBS = "_unfinished"


def _wandb() -> Any:
    return client_package("wandb", "WandbLogger")


class WandbLogger(TrackerLogger):
    """Logs to a run that starts on first use and lasts until `wandb.finish()`. It needs the `wandb` package.

    Args:
        name: The run's name.
        save_dir, dir: The local folder for wandb's files and, by default, for checkpoints.
        version, id: The run's id. A run with that id is resumed.
        offline: Keep the run on disk, for `wandb sync`.
        project: By default `WANDB_PROJECT`, or "lightning_logs".
        log_model: Send checkpoints as artifacts named `checkpoint_name`: "all", or with `True` those kept at the end.
        experiment: A run to use, in place of a new one.
        prefix: Goes before each metric's name, with a hyphen.
        kwargs: For `wandb.init`.
    """

    _rows: int | None = None
    """How many rows the job has logged, as an uninterrupted one would count them."""
    _stored_rows = 0
    _last_repeated_row = 0

    def __init__(
        self,
        name: str | None = None,
        save_dir: PathLike | None = ".",
        version: str | None = None,
        offline: bool = False,
        dir: PathLike | None = None,
        id: str | None = None,
        anonymous: bool | None = None,
        project: str | None = None,
        log_model: bool | Literal["all"] = False,
        experiment: Any = None,
        prefix: str = "",
        checkpoint_name: str | None = None,
        add_file_policy: Literal["mutable", "immutable"] = "mutable",
        **kwargs: Any,
    ) -> None:
        _wandb()
        super().__init__(log_model, prefix)
        folder = dir if dir is not None and save_dir in (None, ".") else save_dir
        if is_url(folder):
            raise MisconfigurationException(f"wandb needs a local `save_dir`, not {folder}. Give the URL as `dirpath`.")
        if offline and log_model:
            raise MisconfigurationException("An `offline` run cannot upload checkpoints. Leave out `log_model`.")
        self.add_file_policy = add_file_policy
        self._experiment = experiment
        self._chooses_version = experiment is None and not (version or id or os.environ.get("WANDB_RUN_ID"))
        self._checkpoint_name = checkpoint_name
        self._wandb_init: dict[str, Any] = {
            "name": name,
            "project": project or os.environ.get("WANDB_PROJECT", "lightning_logs"),
            "dir": None if folder is None else os.fspath(folder),
            "id": version or id,
            "resume": "allow",
            **({"anonymous": "allow"} if anonymous else {}),
            **kwargs,
        }
        if offline and self._wandb_init.get("mode") != "disabled":
            self._wandb_init["mode"] = "offline"

    @property
    def name(self) -> str | None:
        """The project, which names the folder of the checkpoints."""
        return self._wandb_init["project"]  # type: ignore[no-any-return]

    @property
    def version(self) -> str | None:
        return self._wandb_init["id"] if self._experiment is None else self._experiment.id  # type: ignore[no-any-return]

    @property
    def save_dir(self) -> str | None:
        return self._wandb_init["dir"]  # type: ignore[no-any-return]

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        """The `wandb.Run`."""
        if self._experiment is None:
            if (run := _wandb().run) is not None:
                warnings.warn("`WandbLogger` joins the run in progress. For a new one, `wandb.finish()`.", stacklevel=1)
            else:
                if self.save_dir:  # Or wandb would take a temporary folder.
                    os.makedirs(self.save_dir, exist_ok=True)
                run = _wandb().init(**self._wandb_init)
            if self._wandb_init.get("sync_tensorboard"):
                run.define_metric("*", step_metric="global_step")
            else:  # wandb's own step may only rise, and validation counts its batches apart.
                run.define_metric(_STEP)
                run.define_metric("*", step_metric=_STEP, step_sync=True)
            self._experiment = run
        return self._experiment

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        has_step = step is not None and not self._wandb_init.get("sync_tensorboard")
        if rank_zero_only.rank:
            return
        self._rows = self._count_rows() + 1
        if self._rows > self._last_repeated_row:
            self._rows = max(self._rows, self._stored_rows + 1)  # Another job's rows may lie in between.
            self.experiment.log(self._prefixed(metrics) | ({_STEP: step} if has_step else {}) | {_ROW: self._rows})

    def _count_rows(self) -> int:
        return self._count_stored_rows() if self._rows is None else self._rows

    def _count_stored_rows(self) -> int:
        stored = self.experiment.summary.get(_ROW)
        return stored if isinstance(stored, int) else 0

    def mark_position(self, *, durable: bool) -> Mark | None:
        return None if self._experiment is None else {"run": self.version, "rows": self._count_rows()}

    def rewind_to(self, mark: Mark, until: Mark | None, *, is_restart: bool) -> None:
        """A run's rows cannot be deleted or read back here, so a restart leaves out as many as it has already."""
        if is_restart and mark["run"] == self.experiment.id:
            self._stored_rows = self._count_stored_rows()
            self._last_repeated_row = self._stored_rows if until is None else until["rows"]
            self._rows = mark["rows"]

    def read_jobs(self) -> dict[str, Any] | None:
        if self._chooses_version:
            return None
        stored = self.experiment.summary.get(_JOBS)
        return dict(json.loads(stored)) if isinstance(stored, str) else {}

    def write_jobs(self, jobs: dict[str, Any]) -> None:
        self.experiment.summary[_JOBS] = json.dumps(jobs)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        values = {str(name): _as_json(value) for name, value in as_mapping(params).items()}
        self.experiment.config.update(values, allow_val_change=True)

    def watch(
        self, model: nn.Module, log: str | None = "gradients", log_freq: int = 100, log_graph: bool = True
    ) -> None:
        self.experiment.watch(model, log=log, log_freq=log_freq, log_graph=log_graph)

    def log_table(
        self, key: str, columns: Any = None, data: Any = None, dataframe: Any = None, step: int | None = None
    ) -> None:
        self.log_metrics({key: _wandb().Table(columns=columns, data=data, dataframe=dataframe)}, step)

    log_text = log_table

    def log_image(self, key: str, images: list[Any], step: int | None = None, **kwargs: Any) -> None:
        """Each of `kwargs`, such as `caption`, is a list with a value for each image. So too for audio and video."""
        self._log_media(_wandb().Image, key, images, step, kwargs)

    def log_audio(self, key: str, audios: list[Any], step: int | None = None, **kwargs: Any) -> None:
        self._log_media(_wandb().Audio, key, audios, step, kwargs)

    def log_video(self, key: str, videos: list[Any], step: int | None = None, **kwargs: Any) -> None:
        self._log_media(_wandb().Video, key, videos, step, kwargs)

    def _log_media(
        self, kind: Any, key: str, items: list[Any], step: int | None, options: Mapping[str, Sequence[Any]]
    ) -> None:
        if not isinstance(items, list):
            raise TypeError(f"{key!r} needs a list, not a {type(items).__name__}.")
        if uneven := [name for name, values in options.items() if len(values) != len(items)]:
            raise ValueError(f"{uneven} must have a value for each of the {len(items)} items of {key!r}.")
        if not rank_zero_only.rank:
            media = [kind(item, **{name: options[name][at] for name in options}) for at, item in enumerate(items)]
            self.log_metrics({key: media}, step)

    def use_artifact(self, artifact: str, artifact_type: str | None = None) -> Any:
        return self.experiment.use_artifact(artifact, type=artifact_type)

    @staticmethod
    @rank_zero_only
    def download_artifact(
        artifact: str, save_dir: PathLike | None = None, artifact_type: str | None = None, use_artifact: bool = True
    ) -> Any:
        """Download the artifact, and return its folder."""
        run = _wandb().run if use_artifact else None
        found = _wandb().Api().artifact(artifact, type=artifact_type) if run is None else run.use_artifact(artifact)
        return found.download(root=save_dir and os.fspath(save_dir))

    def finalize(self, status: str) -> None:
        if status == "success":
            self._send_kept_checkpoints()

    def _send_checkpoint(self, file: Path, about: dict[str, Any], saver: dict[str, Any], aliases: list[str]) -> None:
        name = self._checkpoint_name or f"model-{self.experiment.id}"
        artifact = _wandb().Artifact(name=name, type="model", metadata=about | saver)
        add = artifact.add_dir if file.is_dir() else artifact.add_file
        add(str(file), name="model.ckpt", policy=self.add_file_policy)
        self.experiment.log_artifact(artifact, aliases=aliases)

    def __getstate__(self) -> dict[str, Any]:
        """A copy goes on with the same run."""
        return {**vars(self), "_experiment": None, "_wandb_init": {**self._wandb_init, "id": self.version}}


def _as_json(value: Any) -> Any:
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return plain(value)
    return value
