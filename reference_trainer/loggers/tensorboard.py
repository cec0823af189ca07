"""Metrics as TensorBoard event files."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reference_trainer._base.batches import move_to_device
from reference_trainer._base.paths import PathLike, as_file_name
from reference_trainer._base.rank_zero import rank_zero_only
from reference_trainer._base.rewinding import Mark
from reference_trainer._checkpoint_io.hparams_file import plain, write_hparams
from reference_trainer.loggers.event_files import event_files, highest_step, move_tail
from reference_trainer.loggers.folder import FolderLogger
from reference_trainer.loggers.logger import rank_zero_experiment
from reference_trainer.loggers.trackers import as_mapping, flattened
from reference_trainer.module import Module, being_traced

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


def tensorboard_is_installed() -> bool:
    return find_spec("tensorboard") is not None


class TensorBoardLogger(FolderLogger):
    """Writes event files and `hparams.yaml` to `<save_dir>/<name>/version_<n>`. It needs the `tensorboard` package.

    Args:
        version: A number, or the folder's whole name.
        log_graph: Also trace the module on its `example_input_array`.
        default_hp_metric: Give hyperparameters the placeholder `hp_metric`, since TensorBoard shows none without one.
        prefix: Goes before each metric's name, with a hyphen.
        sub_dir: A folder inside the version's, for the files.
        kwargs: For torch's `SummaryWriter`.
    """

    _has_fetched = False

    def __init__(
        self,
        save_dir: PathLike,
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        log_graph: bool = False,
        default_hp_metric: bool = True,
        prefix: str = "",
        sub_dir: PathLike | None = None,
        **kwargs: Any,
    ) -> None:
        if not tensorboard_is_installed():
            raise ModuleNotFoundError("`TensorBoardLogger` needs `pip install tensorboard`. `CSVLogger` needs nothing.")
        if isinstance(save_dir, str | os.PathLike):  # Of Lightning's loggers, this one fills in variables.
            save_dir = os.path.expandvars(save_dir)
        super().__init__(save_dir, name, version, prefix)
        self.sub_dir = None if sub_dir is None else os.fspath(sub_dir)
        self._log_graph = log_graph
        self._default_hp_metric = default_hp_metric
        self._writer_options = kwargs
        self._experiment: SummaryWriter | None = None

    @property
    def log_dir(self) -> str:
        return os.path.join(super().log_dir, self.sub_dir) if self.sub_dir else super().log_dir

    @property
    @rank_zero_experiment
    def experiment(self) -> SummaryWriter:
        """The `SummaryWriter`, for images, histograms and the like."""
        if self._experiment is None:
            from torch.utils.tensorboard import SummaryWriter  # Slow to import, and optional.

            if not self._hparams_file.exists():
                write_hparams(self.hparams, self._hparams_file)
            self._experiment = SummaryWriter(str(self._local_folder), **self._writer_options)
        return self._experiment

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for name, value in self._prefixed(metrics).items():
            if isinstance(value, Mapping):  # `add_scalars` makes a folder of each name.
                parts = {as_file_name(str(part)): scalar for part, scalar in value.items()}
                self.experiment.add_scalars(name.replace("\\", "_"), parts, step)
            else:
                self.experiment.add_scalar(name, value, step)

    def log_hyperparams(self, params: Any = None, metrics: Any = None, step: int | None = None) -> None:
        """Also show them in the HParams tab, beside `metrics`: a dict, or one number for `hp_metric`."""
        from torch.utils.tensorboard import FileWriter
        from torch.utils.tensorboard.summary import hparams

        super().log_hyperparams(params)
        if metrics is None:
            metrics = {"hp_metric": -1} if self._default_hp_metric else {}
        elif not isinstance(metrics, Mapping):
            metrics = {"hp_metric": metrics}
        if metrics and not rank_zero_only.rank:
            self.log_metrics(metrics, step)
            values = flattened(plain(as_mapping(params)))
            flat = {name: value if isinstance(value, int | float) else str(value) for name, value in values}
            # `add_hparams` would start another run.
            writer = self.experiment.file_writer or FileWriter(str(self._local_folder))
            for summary in hparams(flat, dict(metrics)):
                writer.add_summary(summary, step)

    def log_graph(self, model: Module, input_array: Any = None) -> None:
        if not self._log_graph:  # The example may be a property that draws random numbers.
            return
        example = model.example_input_array if input_array is None else input_array
        if example is None:
            warnings.warn("`log_graph=True` needs the module to have an `example_input_array`.", stacklevel=2)
        elif isinstance(example, Mapping):
            warnings.warn("`log_graph=True` cannot trace an `example_input_array` that is a dict.", stacklevel=2)
        else:
            modes = [(layer, layer.training) for layer in model.modules()]
            with being_traced():
                self.experiment.add_graph(model, move_to_device(example, model.device))
            for layer, training in modes:
                layer.training = training

    def finalize(self, status: str) -> None:
        if self._experiment is not None:
            self._experiment.close()  # It opens a new file if it is used again.
        super().finalize(status)

    def mark_position(self, *, durable: bool) -> Mark | None:
        if self._experiment is None:
            return None
        self._experiment.flush()
        files = self._event_files()
        if durable:
            self._make_durable(list(files.values()))
        return {"sizes": {name: file.stat().st_size for name, file in files.items()}}

    def rewind_to(self, mark: Mark, until: Mark | None, *, is_restart: bool) -> None:
        """Cut the event files back to their sizes at the mark.

        A purge step alone would not do: validation batches count their own steps, and some readers ignore it.
        """
        writer = self.experiment
        sizes = mark["sizes"]
        if sizes.keys().isdisjoint(self._event_files()):
            return
        writer.close()  # It opens a new file when it is used again.
        kept = []
        for name, file in self._event_files().items():
            if until is not None and file.stat().st_size != until["sizes"].get(name):  # Another job has added to it.
                kept.append(file)
                continue
            if file.stat().st_size > sizes.get(name, 0):
                move_tail(file, sizes.get(name, 0), self._new_file_for_taken_back(".events"))
            if name in sizes:
                kept.append(file)
            else:
                self._remove(file)
        writer.purge_step = highest_step(kept) + 1  # For a TensorBoard that has read those events already.
        self._publish()

    def _event_files(self) -> dict[str, Path]:
        folder = self._local_folder
        if self._mirror is not None and not self._has_fetched:  # Earlier attempts at the job have left theirs there.
            for name in event_files(self._mirror.url):
                if not (folder / name).exists():
                    self._mirror.fetch(name)
            self._has_fetched = True
        return {name: folder / name for name in event_files(folder)}

    def _flush(self) -> None:
        if self._mirror is not None and self._experiment is not None:
            self._experiment.flush()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_experiment": None, "_has_fetched": False}
