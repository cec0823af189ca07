"""Loads an adapter and runs scenarios through it: in this process, in a child, or on several ranks."""
