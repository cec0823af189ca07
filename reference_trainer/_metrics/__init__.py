"""From `self.log` to `callback_metrics` and the loggers."""
