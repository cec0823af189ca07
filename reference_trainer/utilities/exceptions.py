"""`MisconfigurationException`, at the path where Lightning keeps it."""

from reference_trainer._base.errors import MisconfigurationException

__all__ = ["MisconfigurationException"]
