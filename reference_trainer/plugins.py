"""What `Trainer(plugins=...)` takes, at the path where Lightning keeps it."""

from reference_trainer._base.refusals import refusing
from reference_trainer._checkpoint_io.background import AsyncCheckpointIO
from reference_trainer._checkpoint_io.plugins import CheckpointIO, TorchCheckpointIO
from reference_trainer._distributed.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from reference_trainer.strategies.layer_sync import LayerSync, TorchSyncBatchNorm
from reference_trainer.strategies.precision import DoublePrecision, HalfPrecision, MixedPrecision, Precision

__all__ = [
    "AsyncCheckpointIO",
    "CheckpointIO",
    "ClusterEnvironment",
    "DoublePrecision",
    "HalfPrecision",
    "LayerSync",
    "LightningEnvironment",
    "MixedPrecision",
    "Precision",
    "SLURMEnvironment",
    "TorchCheckpointIO",
    "TorchElasticEnvironment",
    "TorchSyncBatchNorm",
]

__getattr__ = refusing(
    __name__,
    {
        "BitsandbytesPrecision DeepSpeedPrecision FSDPPrecision TransformerEnginePrecision XLAPrecision": (
            "Subclass `Precision`."
        ),
        "KubeflowEnvironment LSFEnvironment MPIEnvironment XLAEnvironment": "Subclass `ClusterEnvironment`.",
        "XLACheckpointIO": "Subclass `CheckpointIO`.",
    },
)
