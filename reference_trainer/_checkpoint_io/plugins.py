"""Lets users choose how and where checkpoints are stored."""

from abc import ABC, abstractmethod
from typing import Any

from reference_trainer._base import paths
from reference_trainer._base.paths import PathLike
from reference_trainer._checkpoint_io import folders
from reference_trainer._checkpoint_io.files import read_file, write_checkpoint

_METHODS = ("save_checkpoint", "load_checkpoint", "remove_checkpoint")


class CheckpointIO(ABC):
    """Pass one in `Trainer(plugins=...)`. The strategy's hooks call it, to save and remove on the first rank only."""

    @abstractmethod
    def save_checkpoint(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None) -> None: ...

    @abstractmethod
    def load_checkpoint(
        self, path: PathLike, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]: ...

    @abstractmethod
    def remove_checkpoint(self, path: PathLike) -> None: ...

    def teardown(self) -> None:  # noqa: B027 (optional)
        """An entry point is over, failed or not."""

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        """Plugins that were built on Lightning's base class have the same methods."""
        fits = cls is CheckpointIO and all(hasattr(other, name) for name in (*_METHODS, "teardown"))
        return True if fits and not hasattr(other, "training_step") else NotImplemented


class TorchCheckpointIO(CheckpointIO):
    """The default: torch's format, at a path or a URL, written whole or not at all and verified on loading."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise TypeError(
                "`TorchCheckpointIO` takes no `storage_options`. Configure fsspec, or use a `CheckpointIO`."
            )
        write_checkpoint(checkpoint, paths.location(path, "path"))

    def load_checkpoint(
        self, path: PathLike, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        loaded: dict[str, Any] = read_file(
            paths.source(path, "path"), weights_only=weights_only, map_location=map_location
        )
        return loaded

    def remove_checkpoint(self, path: PathLike) -> None:
        folders.remove_checkpoint(paths.location(path, "path"))
