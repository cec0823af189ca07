"""The trainer: its entry points, its arguments and what hooks can read from it."""

from reference_trainer.trainer.trainer import Trainer

__all__ = ["Trainer"]
