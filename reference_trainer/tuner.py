"""Lightning's tuner, which is refused by name."""

from reference_trainer._base.refusals import refusing

__getattr__ = refusing(__name__, {"Tuner": "Set the learning rate and the batch size yourself."})
