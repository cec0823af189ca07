"""Lightning's data-parallel strategy, on one device."""

import inspect
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from reference_trainer.errors import MisconfigurationException
from reference_trainer.strategies.strategy import Strategy


class DDPStrategy(Strategy):
    """What `strategy="ddp"` uses. It runs on one device only, where there are no gradients to exchange.

    Args:
        settings: Those of torch's `DistributedDataParallel` and of its process group. They concern several processes.
    """

    def __init__(self, **settings: Any) -> None:
        known = {*inspect.signature(DistributedDataParallel).parameters, "process_group_backend", "timeout"}
        if unknown := sorted(settings.keys() - known):
            raise MisconfigurationException(f"`DDPStrategy` does not support {unknown}. Leave them out.")
        self.settings = settings

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """The result has a leading dimension with one entry for each process."""
        return (tensor if sync_grads else tensor.detach()).unsqueeze(0)
