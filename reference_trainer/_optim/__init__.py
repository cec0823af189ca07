"""Optimizers and schedulers: reading their configuration, and following their steps."""
