"""What `Trainer(plugins=...)` takes, at the path where Lightning keeps it."""

from reference_trainer._base.refusals import refusing
from reference_trainer.strategies import MixedPrecision, Precision

__all__ = ["MixedPrecision", "Precision"]

__getattr__ = refusing(
    __name__,
    {
        "DoublePrecision HalfPrecision": 'Pass `precision="64-true"`, `"bf16-true"` or `"16-true"`.',
        "BitsandbytesPrecision DeepSpeedPrecision FSDPPrecision TransformerEnginePrecision XLAPrecision": (
            "Subclass `Precision`."
        ),
        "ClusterEnvironment LightningEnvironment SLURMEnvironment TorchElasticEnvironment": "Start it with `torchrun`.",
        "AsyncCheckpointIO CheckpointIO TorchCheckpointIO XLACheckpointIO": (
            "Override `save_checkpoint` and `load_checkpoint` in a `Strategy`."
        ),
    },
)
