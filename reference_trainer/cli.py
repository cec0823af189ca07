"""Lightning's command-line builder, which is refused by name."""

from reference_trainer.unsupported import refusing

__getattr__ = refusing(
    __name__, {"LightningCLI LightningArgumentParser SaveConfigCallback": "Build the `Trainer` in your own script."}
)
