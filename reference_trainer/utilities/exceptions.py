"""`MisconfigurationException`, at the path where Lightning keeps it."""

from reference_trainer.errors import MisconfigurationException

__all__ = ["MisconfigurationException"]
