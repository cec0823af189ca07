"""The classes in whose place Lightning keeps its own, which have all the private parts that libraries reach for."""

from reference_trainer.callbacks import RichModelSummary, RichProgressBar, TQDMProgressBar
from reference_trainer.loggers import MLFlowLogger, WandbLogger

SET_ASIDE: tuple[type, ...] = (MLFlowLogger, RichModelSummary, RichProgressBar, TQDMProgressBar, WandbLogger)


def hide_from_command_line() -> None:
    """`LightningCLI` refuses a short name that two classes have. It overlooks those of a private module, as this is."""
    for kind in SET_ASIDE:
        kind.__module__ = __name__
