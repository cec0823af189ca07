"""The loops. Start with `fit.py`."""
