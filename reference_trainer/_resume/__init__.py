"""Gathers a checkpoint, and makes a `fit` go on from one as if it had never stopped."""
