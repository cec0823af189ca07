"""Lightning's command-line builder, which is refused by name."""

from reference_trainer._base.refusals import refusing

__getattr__ = refusing(
    __name__,
    {"LightningCLI LightningArgumentParser SaveConfigCallback": "Use Lightning's, after `replace_lightning()`."},
)
