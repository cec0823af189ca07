"""Plugins that make a module's layers work on the batches of all ranks, for as long as `fit` runs."""

from abc import ABC, abstractmethod
from contextlib import ExitStack

from torch import nn

from reference_trainer._distributed import batch_norm


class LayerSync(ABC):
    """Pass one in `Trainer(plugins=...)`. DDP calls it on several ranks. It has to change the module in place."""

    @abstractmethod
    def apply(self, model: nn.Module) -> nn.Module:
        """Change the layers before training, and return the module."""

    @abstractmethod
    def revert(self, model: nn.Module) -> nn.Module:
        """Change them back afterwards, and return the module."""


class TorchSyncBatchNorm(LayerSync):
    """Another way to say `sync_batchnorm=True`."""

    def apply(self, model: nn.Module) -> nn.Module:
        self._undo = ExitStack()
        self._undo.enter_context(batch_norm.synchronized(model))
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        vars(self).pop("_undo", ExitStack()).close()
        return model
