"""Code that listens to a run from outside the module."""

from reference_trainer.callbacks.callback import Callback

__all__ = ["Callback"]
