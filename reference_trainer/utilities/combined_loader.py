"""`CombinedLoader`, at the path where Lightning keeps it."""

from reference_trainer._data.combined import CombinedLoader

__all__ = ["CombinedLoader"]
