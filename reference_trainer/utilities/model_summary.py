"""The table of a module's layers, at the path where Lightning keeps it."""

from reference_trainer.callbacks.layer_table import ModelSummary, summarize

__all__ = ["ModelSummary", "summarize"]
