"""The base class of datamodules."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial
from typing import IO, TYPE_CHECKING, Any, Self

import torch
from torch.utils.data import DataLoader, IterableDataset

from reference_trainer._base.batches import map_members, move_to_device
from reference_trainer._base.class_only import class_only
from reference_trainer._base.paths import PathLike
from reference_trainer._base.randomness import isolated_randomness
from reference_trainer._checkpoint_io.rebuilding import rebuild_datamodule
from reference_trainer._data.combined import CombinedLoader, length_of, members_of
from reference_trainer._data.feed import as_loader
from reference_trainer._data.without_loaders import WithoutLoaders
from reference_trainer._dispatch.dispatcher import Dispatcher
from reference_trainer.hyperparameters import HasHyperparameters
from reference_trainer.profilers import PassThroughProfiler
from spec import REGISTRY, Owner, Stage
from spec.interfaces import DataModuleHooks
from spec.signatures import signature_of

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer


class DataModule(WithoutLoaders, DataModuleHooks, HasHyperparameters):
    """Loaders and batch transfer, kept apart from the model. Where both override a hook, this one is used."""

    trainer: Trainer | None = None
    name: str | None = None
    prepare_data_per_node: bool = True
    allow_zero_length_dataloader_with_multiple_devices = False
    """Only for programs that read it: a rank without training batches is always refused."""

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
        parameters = signature_of(cls).parameters
        takes_any = cls.__init__ is not DataModule.__init__ and any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
        )
        wanted = {name: value for name, value in options.items() if takes_any or name in parameters}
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

    def __str__(self) -> str:
        """Give the size of each stage's datasets, for which it asks the loader hooks."""
        owners: Any = partial(list, [(Owner.DATAMODULE, self)])
        hooks = Dispatcher(REGISTRY, owners, {Owner.DATAMODULE: DataModule}, PassThroughProfiler(), tuple(Stage))
        lines = []
        for stage in Stage:
            try:
                hooks.bind()
                with isolated_randomness(torch.device("cpu")):
                    sizes = _describe(getattr(hooks, f"{stage.short_name}_dataloader")())
            except Exception:  # It has no such loader, or `setup` has not run.
                sizes = "None"
            lines.append(f"{{{stage.capitalize()} dataloader: {sizes}}}")
        return os.linesep.join(lines)

    def __getstate__(self) -> dict[str, Any]:
        # A dataset that refers to its datamodule is pickled for loader workers, and must not take the trainer along.
        return {name: value for name, value in vars(self).items() if name != "trainer"}


def _describe(given: Any) -> str:
    sizes = []
    for loader in members_of(as_loader(given, "A loader hook", "sequential")):
        length = length_of(getattr(loader, "dataset", None))
        sizes.append(f"size={'NA' if length is None else length}")
    if not isinstance(given, Mapping | list | tuple | CombinedLoader):
        return sizes[0]
    return " ; ".join(f"{number}. {size}" for number, size in enumerate(sizes, 1))


def _loaders(datasets: Any, shuffle: bool, options: dict[str, Any]) -> Any:
    if isinstance(datasets, Mapping | list | tuple):
        return map_members(datasets, _loaders, shuffle, options)
    shuffle = shuffle and not isinstance(datasets, IterableDataset)
    return DataLoader(datasets, shuffle=shuffle, pin_memory=torch.cuda.is_available(), **options)
