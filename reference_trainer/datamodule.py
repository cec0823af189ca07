"""The base class of datamodules."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import IO, TYPE_CHECKING, Any, Self

import torch
from torch.utils.data import DataLoader, IterableDataset

from reference_trainer._base.batches import map_members, move_to_device
from reference_trainer._base.class_only import class_only
from reference_trainer._base.paths import PathLike
from reference_trainer._checkpoint_io.rebuilding import rebuild_datamodule
from reference_trainer.hyperparameters import HasHyperparameters
from spec.interfaces import DataModuleHooks
from spec.signatures import signature_of

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer


class DataModule(DataModuleHooks, HasHyperparameters):
    """Loaders and batch transfer, kept apart from the model. Where both override a hook, this one is used."""

    trainer: Trainer | None = None
    prepare_data_per_node: bool = True

    CHECKPOINT_HYPER_PARAMS_KEY = "datamodule_hyper_parameters"
    CHECKPOINT_HYPER_PARAMS_NAME = "datamodule_hparams_name"
    CHECKPOINT_HYPER_PARAMS_TYPE = "datamodule_hparams_type"

    @classmethod
    def from_datasets(
        cls,
        train_dataset: Any = None,
        val_dataset: Any = None,
        test_dataset: Any = None,
        predict_dataset: Any = None,
        batch_size: int = 1,
        num_workers: int = 0,
        **datamodule_kwargs: Any,
    ) -> Self:
        """A datamodule with a `DataLoader` for each dataset, or each of a list or dict. Training data is shuffled."""
        options = {"batch_size": batch_size, "num_workers": num_workers}
        wanted = {name: value for name, value in options.items() if name in signature_of(cls).parameters}
        built = cls(**datamodule_kwargs, **wanted)
        datasets = {"train": train_dataset, "val": val_dataset, "test": test_dataset, "predict": predict_dataset}
        for stage, dataset in datasets.items():
            if dataset is not None:
                setattr(built, f"{stage}_dataloader", partial(_loaders, dataset, stage == "train", options))
        return built

    @class_only
    def load_from_checkpoint(
        cls,
        checkpoint_path: PathLike | IO[bytes],
        map_location: Any = None,
        hparams_file: PathLike | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """A new datamodule with a checkpoint's hyperparameters and state, as in `Module.load_from_checkpoint`."""
        return rebuild_datamodule(cls, DataModule, checkpoint_path, map_location, hparams_file, weights_only, kwargs)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return move_to_device(batch, device)

    def __getstate__(self) -> dict[str, Any]:
        # A dataset that refers to its datamodule is pickled for loader workers, and must not take the trainer along.
        return {name: value for name, value in vars(self).items() if name != "trainer"}


def _loaders(datasets: Any, shuffle: bool, options: dict[str, Any]) -> Any:
    if isinstance(datasets, Mapping | list | tuple):
        return map_members(datasets, _loaders, shuffle, options)
    return DataLoader(datasets, shuffle=shuffle and not isinstance(datasets, IterableDataset), **options)
