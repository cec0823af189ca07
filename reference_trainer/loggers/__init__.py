"""Where logged metrics go."""

from reference_trainer.loggers.logger import Logger

__all__ = ["Logger"]
