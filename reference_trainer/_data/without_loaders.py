"""The default loader hooks of modules and datamodules."""

from typing import Any

from reference_trainer._base.errors import MisconfigurationException


class MissingLoader(MisconfigurationException, NotImplementedError):
    """Programs call a loader hook to learn whether there is such a loader, and catch either of these classes."""


class WithoutLoaders:
    def train_dataloader(self) -> Any:
        raise _missing(self, "train_dataloader")

    def val_dataloader(self) -> Any:
        raise _missing(self, "val_dataloader")

    def test_dataloader(self) -> Any:
        raise _missing(self, "test_dataloader")

    def predict_dataloader(self) -> Any:
        raise _missing(self, "predict_dataloader")


def _missing(owner: object, hook: str) -> MissingLoader:
    return MissingLoader(f"{type(owner).__name__} does not define `{hook}`.")
