"""Binds each hook of the registry to one callable."""
