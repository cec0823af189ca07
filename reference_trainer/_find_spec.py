"""Imported first, so that a user's own `spec` cannot take the place of ours. See `spec/shadowing.py`."""

from importlib import import_module
from pathlib import Path

__path__ = [str(Path(__file__).parents[1] / "spec")]  # By place, since the name may be taken.
import_module(f"{__name__}.shadowing").install("reference_trainer")
