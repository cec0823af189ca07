"""The reference trainer with its ranks sharded: `hook-conformance run --trainer tests.sharding.adapter:Sharded`."""

import torch.distributed as dist
from torch.distributed.tensor import DTensor

from conformance.adapters.reference import ReferenceAdapter
from reference_trainer.strategies import FSDPStrategy


class Sharded(ReferenceAdapter):
    def describe(self):
        return super().describe().model_copy(update={"name": "reference, sharded"})

    def trainer_arguments(self, kit, call):
        arguments = super().trainer_arguments(kit, call)
        if kit.scenario.ranks > 1:
            DTensor.tolist = as_list
            arguments["strategy"] = FSDPStrategy()
        return arguments


def as_list(tensor):
    """How the suite reads weights and gradients. After a failure, a rank has only its own part."""
    return (tensor.full_tensor() if dist.is_initialized() else tensor.to_local()).tolist()
