"""The adapters that ship with the suite."""
