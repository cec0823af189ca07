"""Lightning's command-line builder, which is refused by name."""

from reference_trainer._base.refusals import refusing

__getattr__ = refusing(
    __name__, {"LightningCLI LightningArgumentParser SaveConfigCallback": "Build the `Trainer` in your own script."}
)
